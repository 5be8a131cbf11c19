// Mutates the frames and values of calls and topics for a time: node scripts/fuzz-patterns.mjs SECONDS
import { setImmediate as nextIteration } from 'node:timers/promises'
import { tryMutations } from '../__test__/helpers/mutation.mjs'

const end = Date.now() + 1000 * Number(process.argv[2] ?? 60)
let [seed, refusals] = [0, 0]
while (Date.now() < end) {
  for (let count = 0; count < 100; count++) refusals += tryMutations(seed++)
  await nextIteration()
}
console.log(`${2 * seed} inputs, ${refusals} refused, no finding`)
