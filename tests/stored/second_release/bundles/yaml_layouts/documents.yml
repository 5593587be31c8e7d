---
id: doc-1
prompt: |
  Two
  lines.
---
id: doc-2
prompt: >-
  One
  line.
config.x: 1
...
---
