// WEFTNET_MODEL_SEEDS sets how many seeds run: slow surroundings lower it, and a search for faults raises it.
import test from 'ava'
import { child } from '../helpers/child.mjs'

const end = async ({ tell }, { seed, addresses }) =>
  (await import('./__test__/helpers/model.mjs')).runEnd(seed, addresses, tell)

for (let seed = 0; seed < Number(process.env.WEFTNET_MODEL_SEEDS ?? 8); seed++) {
  test(`two processes that send and read in every way agree on every message (seed ${seed})`, async (t) => {
    const listening = child(t, end, { seed })
    const ends = [listening, child(t, end, { seed, addresses: await listening.next() })]
    for (const { calls, arrived } of await Promise.all(ends.map(({ next }) => next())))
      t.true(arrived > calls / 4 && arrived < calls, `${arrived} of ${calls} calls sent their message`)
    for (const { exited } of ends) t.deepEqual(await exited, { code: 0, signal: null, stderr: '' })
  })
}
