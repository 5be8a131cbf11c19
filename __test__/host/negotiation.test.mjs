// Ends that cannot agree: their versions differ, or a relay has changed what one of them said.
import { once } from 'node:events'
import net from 'node:net'
import test from 'ava'
import { Mesh, RpcClient, Subscriber } from 'weftnet'
import { freePort, manager } from '../helpers/fabric.mjs'
import { dial, follow, publish, serve } from '../helpers/patterns.mjs'
import { relay } from '../helpers/relay.mjs'

const mismatchWith = (theirs) => ({
  code: 'ERR_PROTOCOL',
  message: new RegExp(`the peer speaks weftnet protocol version ${theirs}, and this end version 4; upgrade both ends`),
})

/** Makes a greeting or a refusal one from an end that speaks this range of versions. */
function speaking(lowest, highest) {
  return (chunk) => {
    if (chunk.includes('WEFT')) chunk.set([lowest, highest], chunk.indexOf('WEFT') + 4)
    return chunk
  }
}

/** A relay in front of a listener, at which each end seems to the other to speak these versions. */
async function seemingToSpeak(t, { host, port }, versions) {
  const server = net.createServer((near) => {
    const far = net.connect(port, host)
    for (const [from, to] of [
      [near, far],
      [far, near],
    ]) {
      from.on('data', (chunk) => to.write(speaking(...versions)(chunk)))
      from.on('error', () => {}).on('close', () => to.end())
    }
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  t.teardown(() => server.close())
  return { host: '127.0.0.1', port: server.address().port, provider: 'tcp' }
}

for (const versions of [
  [1, 3],
  [5, 5],
]) {
  test(`a peer of version ${versions[1]} is refused at once by every kind of dial, also with retry`, async (t) => {
    const [owner, mismatch] = [manager(t), mismatchWith(versions[1])]
    const [listener, mesh] = [await owner.listen(freePort), await Mesh.listen(freePort, { manager: owner })]
    const address = await seemingToSpeak(t, listener.address, versions)
    const patient = { retry: true, timeoutMs: 60_000 }
    for (const connect of [
      () => owner.connect(address, patient),
      () => mesh.peer(address, patient),
      () => RpcClient.connect(address, { ...patient, manager: owner }),
      () => Subscriber.connect(address, { ...patient, manager: owner }),
    ]) {
      const [[seen]] = await Promise.all([once(listener, 'rejected'), t.throwsAsync(connect, mismatch)])
      t.regex(seen.message, mismatch.message)
    }
  })
}

test('a subscriber that redials, and a client that has another server, warn of a peer of another version', async (t) => {
  const [versions, warned] = [
    [4, 4],
    async () => t.regex((await once(process, 'warning'))[0].message, mismatchWith(5).message),
  ]
  const path = await relay(t, await seemingToSpeak(t, (await publish(t)).address, versions))
  const subscriber = await follow(t, path)
  versions.fill(5)
  path.cut()
  await warned()
  await subscriber.close()

  const { address } = await serve(t, {})
  await Promise.all([warned(), dial(t, { servers: [await seemingToSpeak(t, address, versions), address] })])
})

test('a version that is changed on its way is not blamed on either end', async (t) => {
  const owner = manager(t)
  const { address } = await relay(t, (await owner.listen(freePort)).address, speaking(9, 9))
  await t.throwsAsync(owner.connect(address), { code: 'ERR_PROTOCOL', message: /altered on its way/ })
})

test('with a secret, a relay cannot change a hello', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen(freePort, { secret: 'key' })
  const connect = async (change) =>
    owner.connect((await relay(t, listener.address, change)).address, { secret: 'key', metadata: 'a hello' })
  const alter = (chunk) => Buffer.from(chunk.toString('latin1').replace('a hello', 'a jello'), 'latin1')
  await (await connect((chunk) => chunk)).close()
  const [[rejection]] = await Promise.all([
    once(listener, 'rejected'),
    t.throwsAsync(connect(alter), { code: 'ERR_AUTH', message: /altered on its way/ }),
  ])
  t.regex(rejection.message, /altered on its way/)
})

test('a connection that resumes ends with both versions when its peer comes back as another', async (t) => {
  const [owner, resuming, versions] = [manager(t), { resumeTimeoutMs: 60_000 }, [4, 4]]
  const listener = await owner.listen(freePort, resuming)
  const { address, cut } = await relay(t, await seemingToSpeak(t, listener.address, versions))
  const [connection] = await Promise.all([owner.connect(address, resuming), listener.accept()])
  versions.fill(5)
  cut()
  await t.throwsAsync(connection.receive(), mismatchWith(5))
})
