// Mutates the frames and values of calls and topics for a time: node scripts/fuzz-patterns.mjs SECONDS
import { setImmediate as nextIteration } from 'node:timers/promises'
import { tryMutations } from '../__test__/helpers/mutation.mjs'
import { checkValues } from '../__test__/helpers/values.mjs'

const DAMAGES = 40
const end = Date.now() + 1000 * Number(process.argv[2] ?? 60)
let [seed, frames, values] = [0, 0, 0]
for (; Date.now() < end; seed++) {
  frames += tryMutations(seed)
  values += checkValues(seed, DAMAGES)
  if (seed % 100 === 0) await nextIteration()
}
console.log(`${frames} of ${seed} conversations and ${values} of ${DAMAGES * seed} values refused, no finding`)
