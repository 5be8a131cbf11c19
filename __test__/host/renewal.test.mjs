// Certificates that are renewed under running ends, and listeners that are known by a URI.
import { once } from 'node:events'
import test from 'ava'
import { Mesh } from 'weftnet'
import { identity, selfSigned, signed } from '../helpers/certificates.mjs'
import { codeOf, freePort, until } from '../helpers/fabric.mjs'
import { cut, dial, follow, managerOf, publish, serve } from '../helpers/patterns.mjs'

const [oldRoot, newRoot] = [selfSigned('old-root'), selfSigned('new-root')]
const [before, after] = [oldRoot, newRoot].map((root) => ({
  ...identity(signed(`by-${root.name}`, root, { subject: 'node' })),
  ca: root.cert,
}))
const meshOf = (t, options, address = freePort) => Mesh.listen(address, { manager: managerOf(t), ...options })

const LISTENING = {
  Listener: [
    (t, options) => managerOf(t).listen(freePort, options),
    (t, { address }, options) => managerOf(t).connect(address, options),
  ],
  Mesh: [meshOf, async (t, { address }, options) => (await meshOf(t, options)).peer(address)],
  RpcServer: [(t, options) => serve(t, {}, options), (t, { address }, options) => dial(t, address, options)],
  Publisher: [publish, follow],
}

for (const [name, [listen, connect]] of Object.entries(LISTENING)) {
  test(`a ${name} takes renewed certificates up for later callers, and keeps its open connections`, async (t) => {
    const end = await listen(t, { tls: before })
    const outcomes = async () => [
      await codeOf(connect(t, end, { tls: before })),
      await codeOf(connect(t, end, { tls: after })),
    ]
    const [connected] = await outcomes()
    const open = [...managerOf(t).connections]
    for (const [bad, message] of [
      [{ ...after, key: before.key }, /tls.key is not the key/],
      [{ ...after, ca: 'text' }, /tls.ca holds no certificate/],
      [{ ...after, ca: undefined }, /tls.ca is undefined/],
      [{ ca: false }, /not taken away/],
      [{}, /must have cert, key or ca/],
      [after.key, /^tls must be an object with cert, key or ca$/],
    ])
      t.throws(() => end.setSecureContext(bad), { name: 'TypeError', message })
    t.deepEqual(await outcomes(), [connected, 'ERR_AUTH'])
    end.setSecureContext(identity(after))
    // The `ca` that was left out still keeps strangers out.
    t.is(await codeOf(connect(t, end, { tls: after })), 'ERR_AUTH')
    t.is(await codeOf(connect(t, end, { tls: { ...before, ca: after.ca } })), connected)
    end.setSecureContext({ ca: after.ca })
    t.deepEqual(await outcomes(), ['ERR_AUTH', connected])
    t.true(connected !== 'ERR_AUTH' && open.length > 0 && open.every((it) => managerOf(t).connections.has(it)))
  })
}

for (const [name, listening] of [
  ['RpcClient', 'RpcServer'],
  ['Subscriber', 'Publisher'],
]) {
  test(`a ${name} redials with renewed certificates`, async (t) => {
    const [listen, connect] = LISTENING[listening]
    const peer = await listen(t, { tls: before })
    const end = await connect(t, peer, { tls: before })
    t.throws(() => end.setSecureContext({ cert: after.cert }), { name: 'TypeError', message: /not the key/ })
    peer.setSecureContext(after)
    cut(t, peer)
    t.is((await once(end, 'dialError'))[0].code, 'ERR_AUTH')
    end.setSecureContext(after)
    await once(end, 'connect')
  })
}

test('a mesh member dials with renewed certificates, and is still known to its peers', async (t) => {
  const both = { ...before, ca: before.ca + after.ca }
  const [member, known] = [await meshOf(t, { tls: both }), await meshOf(t, { tls: both })]
  const connection = await member.peer(known.address)
  for (const each of [member, known]) each.setSecureContext(identity(after))
  t.is(await member.peer(`localhost:${known.address.port}`), connection)
  await t.notThrowsAsync(member.peer((await meshOf(t, { tls: after })).address))
})

const [NAMES, REORDERED] = ['IP:127.0.0.1,DNS:localhost', 'DNS:localhost,IP:127.0.0.1'].map(
  (names) => `subjectAltName=${names}`,
)
const named = (name, by, options) => signed(name, by, { subject: 'member', extensions: NAMES, ...options })
const [issued, ownSigned] = [named('issued', oldRoot), named('own', undefined)]

for (const [change, first, second, isSameHolder] of [
  ['a new key', issued, named('new-key', oldRoot), true],
  ['its names in another order', issued, named('reordered', oldRoot, { extensions: REORDERED }), true],
  ['another subject', issued, named('stranger', oldRoot, { subject: 'stranger' }), false],
  ['a further name', issued, named('wider', oldRoot, { extensions: `${NAMES},DNS:other` }), false],
  ['no authority and its old key', ownSigned, named('own-again', undefined, { renews: ownSigned }), true],
  ['no authority and a new key', ownSigned, named('own-new-key', undefined), false],
]) {
  test(`a renewed certificate with ${change} stands for ${isSameHolder ? 'the same' : 'another'} member and server`, async (t) => {
    const ca = oldRoot.cert + first.cert + second.cert
    const [tls, callerTls] = [first, before].map((certificate) => ({ ...identity(certificate), ca }))
    const [member, caller] = [await meshOf(t, { tls }), await meshOf(t, { tls: callerTls })]
    const connection = await caller.peer(member.address)
    member.setSecureContext(identity(second))
    const outcome = await caller.peer(`localhost:${member.address.port}`).catch(({ code }) => code)
    t.is(outcome, isSameHolder ? connection : 'ERR_AUTH')

    const server = await serve(t, {}, { tls })
    const client = await dial(t, { servers: [server.address] }, { tls: callerTls })
    server.setSecureContext(identity(second))
    client.setServers([server.address, `localhost:${server.address.port}`])
    const ofLoopback = () => client.stats().servers.filter(({ address }) => address.host === '127.0.0.1')
    const opened = managerOf(t).stats().connectionsOpened
    await until(() => managerOf(t).stats().connectionsOpened > opened)
    await until(() => ofLoopback().every(({ isConnected }) => isConnected))
    t.is(ofLoopback().length, isSameHolder ? 1 : 2)
  })
}

test('an end with no certificates has none to renew', async (t) => {
  for (const options of [{}, { secret: 'a secret', tls: true }]) {
    const server = await serve(t, {}, options)
    for (const end of [server, await dial(t, server.address, options)])
      t.throws(() => end.setSecureContext(after), { name: 'TypeError', message: /only where `tls` was given some/ })
  }
})

test('a servername that is a URI must be a URI name of the listener’s certificate', async (t) => {
  const uri = 'spiffe://pods.test/ns/store'
  const extensions = `subjectAltName=URI:${uri},URI:urn:example:store,IP:127.0.0.1`
  const outcomeWith = async (certificate, servername) => {
    const { address } = await serve(t, { ping: () => 'pong' }, { tls: identity(certificate) })
    const calling = dial(t, address, { tls: { ca: oldRoot.cert, servername } }).then((client) => client.call('ping'))
    return calling.catch(({ code }) => code)
  }
  const store = signed('store', oldRoot, { extensions })
  for (const name of [uri, 'urn:example:store']) t.is(await outcomeWith(store, name), 'pong')
  for (const name of [`${uri}2`, 'spiffe://pods.test/ns', 'spiffe://127.0.0.1'])
    t.is(await outcomeWith(store, name), 'ERR_AUTH')
  t.is(await outcomeWith(signed('untrusted', newRoot, { extensions }), uri), 'ERR_AUTH')
  t.is(await outcomeWith(signed('any-host', oldRoot, { extensions: 'subjectAltName=IP:0.0.0.0' }), uri), 'ERR_AUTH')
})
