// The examples, and the code in the docs.
import { root } from '../helpers/child.mjs'
import { testExamples } from '../helpers/examples.mjs'

testExamples(
  root,
  [
    ['parameter-server', 'fitted 250000 weights in 90 updates\n'],
    ['detector-feed', 'recorded 96000 fragments; the monitor saw or counted 96000\n'],
  ],
  ['docs/operating.md', 'docs/security.md'],
)
