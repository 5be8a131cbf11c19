// This process itself runs on the strict fabric, with two devices whose keys each hold for one endpoint.
import test from 'ava'
import { onStrictFabric } from '../helpers/connectionless.mjs'
import { pair, until } from '../helpers/fabric.mjs'
import { survivesRailLoss } from '../helpers/rail-loss.mjs'

Object.assign(process.env, onStrictFabric('cxi', { DEVICES: 2, DEAD: 0, CLOSE_MS: 100 }).env)

// Each connection opens four endpoints: the dialler's and the acceptor's of one rail, and then of the other. A redial
// opens two more.
for (const [endpoint, whose] of [
  [1, 'the sender’s first'],
  [10, 'the receiver’s second'],
]) {
  test(`nothing is lost when ${whose} device falls silent under messages, placed transfers and reads`, async (t) => {
    const [a, b, , owner] = await pair(t, { peerTimeoutMs: 2000 }, undefined, { over: 'cxi' })
    const checkExposure = await survivesRailLoss(t, owner, a, b, () =>
      Object.assign(process.env, { STRICT_DEAD: endpoint }),
    )
    await until(() => [a, b].every((end) => end.stats().rails.every(({ up }) => up)))
    // Its keys do not hold on the new endpoints.
    await checkExposure()
    t.deepEqual(
      [a, b].map((end) =>
        end
          .stats()
          .rails.map(({ up, redials }) => up && redials)
          .toSorted(),
      ),
      [
        [0, 1],
        [0, 1],
      ],
    )
    await Promise.all([a.close(), b.close()])
  })
}
