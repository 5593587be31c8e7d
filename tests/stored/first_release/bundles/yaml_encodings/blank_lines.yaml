

- access:
  - action: disable
    role: default
    tools:
    - simulate
  config:
    n: 3
    rate: 1.5
  id: blank_lines-007
  prompt: 'Café; say "hi",

    then pay 5 €.'
- config:
    tags:
    - x
  id: blank_lines-8
  max_calls: 4
  prompt: '[1] No.'
  split: eval
  turns:
  - a
  - b

 

