- access:
  - action: disable
    role: default
    tools:
    - simulate
  config:
    n: 3
    rate: 1.5
  id: windows1252-007
  prompt: 'Café; say "hi",

    then pay 5 €.'
- config:
    tags:
    - x
  id: windows1252-8
  max_calls: 4
  prompt: '[1] No.'
  split: eval
  turns:
  - a
  - b
