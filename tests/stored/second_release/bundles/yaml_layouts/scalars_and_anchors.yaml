# A comment.
- &base
  id: 1.10
  prompt: 42
  turns: [yes, 010]
  config: {land: no, code: 007, time: 3:30, day: 2024-01-02, stamp: 2024-01-02T03:04:05Z, small: 1e-3, on: true, n: -5, q: '5', top: .inf, no: ~, 1: one, hex: 0x1F, big: 1_000, caps: True}
- <<: *base
  id: 007
