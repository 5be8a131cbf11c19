import { once } from 'node:events'
import test from 'ava'
import { codeOf, freePort, manager, pair, sleep, until } from '../helpers/fabric.mjs'

async function guarded(t, options) {
  const owner = manager(t)
  const listener = await owner.listen(freePort, options)
  const [accepted, rejected] = [[], []]
  listener.on('connection', (connection) => accepted.push(connection)).on('rejected', (error) => rejected.push(error))
  return { listener, accepted, rejected, call: (options) => owner.connect(listener.address, options) }
}

test('with the same secret, metadata passes both ways', async (t) => {
  const [a, b] = await pair(
    t,
    { secret: 'sésame', metadata: 'caller' },
    { secret: Buffer.from('sésame'), metadata: Buffer.alloc(4096, 1) },
  )
  t.deepEqual([`${b.peerMetadata}`, a.peerMetadata], ['caller', Buffer.alloc(4096, 1)])
  t.deepEqual([a.localAddress, a.remoteAddress], [b.remoteAddress, b.localAddress])
})

test('a wrong secret, or one on one end only, fails at both ends before admit', async (t) => {
  for (const [held, tried] of [
    ['key', 'guess'],
    ['key', false],
    [false, 'key'],
  ]) {
    const { accepted, rejected, call } = await guarded(t, { secret: held, admit: () => t.fail() })
    t.is(await codeOf(call({ secret: tried, retry: true })), 'ERR_AUTH')
    await until(() => rejected.length > 0)
    t.deepEqual([accepted, rejected.map((error) => error.code)], [[], ['ERR_AUTH']])
  }
})

test('admit decides, at its own pace, and a throw turns the caller down', async (t) => {
  const cause = new Error('broken')
  const admit = async ({ metadata, remoteAddress }) => {
    await sleep(10)
    if (`${metadata}` === 'throw') throw cause
    return `${metadata}` === 'friend' && remoteAddress.port > 0
  }
  const { accepted, rejected, call } = await guarded(t, { admit })
  for (const metadata of ['stranger', 'throw']) t.is(await codeOf(call({ metadata })), 'ERR_REJECTED')
  await call({ metadata: 'friend' })
  await until(() => accepted.length === 1)
  t.deepEqual(
    rejected.map((error) => [error.code, error.cause]),
    [
      ['ERR_REJECTED', undefined],
      ['ERR_REJECTED', cause],
    ],
  )
})

test('maxConnections holds under a rush, and a closed connection makes room', async (t) => {
  const { accepted, call } = await guarded(t, { maxConnections: 2 })
  const outcomes = await Promise.all(Array.from({ length: 4 }, () => codeOf(call())))
  t.deepEqual(outcomes.toSorted(), ['ERR_REJECTED', 'ERR_REJECTED', 'resolved', 'resolved'])
  await accepted[0].close()
  await t.notThrowsAsync(call())
})

test('retry keeps dialling until a listener comes, or until the deadline', async (t) => {
  const owner = manager(t)
  const gone = await owner.listen(freePort)
  await gone.close()
  await t.throwsAsync(owner.connect(gone.address, { retry: true, timeoutMs: 1500 }), {
    code: 'ETIMEDOUT',
    message: /1500 ms.*refused/,
  })
  const dialling = owner.connect(gone.address, { retry: true, timeoutMs: 30_000 })
  await sleep(100)
  await t.notThrowsAsync(Promise.all([dialling, once(await owner.listen(gone.address), 'connection')]))
})
