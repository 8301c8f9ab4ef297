- name: rollgym
  _target_: rollgym.trainers.verl.AgentLoop
  env: search-r1
  options:
    retriever: http://127.0.0.1:8000/retrieve
  limits: {turns: 5, turn_tokens: 512, observation_tokens: 500}
  record: out/verl-episodes
