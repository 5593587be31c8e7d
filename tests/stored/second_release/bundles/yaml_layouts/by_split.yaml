train:
  - {id: s1, prompt: no, config: {a: &list [1, 2], b: *list}}
Eval:
  - {ID: s2, Prompt: 2024-01-02, role: null, seed: 3}
