// The examples, and the code in the docs.
import { root } from '../helpers/child.mjs'
import { testExamples } from '../helpers/examples.mjs'

testExamples(root)
