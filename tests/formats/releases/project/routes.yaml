desk: {env: "desk.py:Desk", limits: {turns: 5}}
nq: {env: search-r1, options: {retriever: corpus.jsonl}}
