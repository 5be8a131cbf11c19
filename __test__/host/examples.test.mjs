// The examples, and the code in the docs.
import { root } from '../helpers/child.mjs'
import { testExamples } from '../helpers/examples.mjs'

testExamples(root, [
  ['kv-cache', '3 requests computed 768 blocks and fetched 1152; the cache holds 768\n'],
  ['gateway', 'ada said hello\nada said one two\nrefused with ERR_INVALID\nrefused with E_DENIED\n'],
])
