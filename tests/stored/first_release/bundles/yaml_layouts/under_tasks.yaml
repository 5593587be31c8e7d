tasks:
- id: u1
  prompt:
  - {role: system, content: Be brief.}
  - {role: user, content: 3:30}
  config: '{"x": 1}'
