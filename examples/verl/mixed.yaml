- name: rollgym
  _target_: rollgym.trainers.verl.AgentLoop
  env: mix
  options:
    # Each key is a row's data_source, or a glob.
    routes:
      nq:
        env: search-r1
        options:
          retriever: http://127.0.0.1:8000/retrieve
        limits: {turns: 5, turn_tokens: 512, observation_tokens: 500}
      taco:
        env: code
        options: {tests: 15}
      gsm8k:
        env: math
  # DAPO's soft penalty, over the last 512 tokens before data.max_response_length.
  shape: overlong_penalty(limit=4096, buffer=512)
  record: out/verl-mixed-episodes
