rollgym:
  env: mix
  options:
    routes:
      # Search-R1's two training sources. They have the same settings, so they share a retriever's client.
      nq: &search
        env: search-r1
        options: {retriever: "http://127.0.0.1:8000/retrieve"}
        limits: {turns: 5, turn_tokens: 512, observation_tokens: 500}
      hotpotqa: *search
      taco: {env: code}
      "*math*": {env: math}
  # The limit is train.sh's --rollout-max-response-len.
  shape: overlong_penalty(limit=4096, buffer=512)
  record: out/slime-mix-episodes
