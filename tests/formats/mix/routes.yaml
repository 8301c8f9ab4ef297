nq: {env: search-r1, options: {retriever: none}, limits: {turns: 3}}
"trivia*": {env: search-r1, options: {retriever: none, top_k: 1}, name: closed-book}
