- name: rollgym
  _target_: rollgym.trainers.verl.AgentLoop
  env: search-r1
  options:
    # With several nodes, give an address that all of them can reach.
    retriever: http://127.0.0.1:8000/retrieve
  limits: {turns: 5, turn_tokens: 512, observation_tokens: 500}
  record: out/verl-episodes
