import { MiB, pattern, until } from './fabric.mjs'

/** Sends, places and reads remotely, calls `cut` in the middle of it, and checks every byte. It gives a check that its exposure still works. */
export async function survivesRailLoss(t, owner, a, b, cut) {
  const [source, target, copy] = [0, 1, 2].map(() => owner.allocate(3 * MiB).data)
  source.set(pattern(3 * MiB))
  const { token } = a.expose(source, 'read')
  for (let round = 0; round < 5; round++) {
    const transfers = [b.receiveInto(target.fill(0)), a.sendZeroCopy(source), b.read(token, copy.fill(0))]
    for (let index = 0; index < 50; index++) a.send(pattern(20_000, index))
    if (round === 2) await new Promise((resolve) => setTimeout(() => resolve(cut()), 1))
    await Promise.all(transfers)
    let good = 0
    for (let index = 0; index < 50; index++) good += (await b.receive()).data.equals(pattern(20_000, index))
    t.deepEqual([good, target.equals(source), copy.equals(source)], [50, true, true])
  }
  await until(() => [a, b].every((end) => end.stats().rails.some((rail) => !rail.up || rail.redials > 0)))
  return async () => t.true((await b.read(token, copy.fill(0)).then(() => copy)).equals(source))
}
