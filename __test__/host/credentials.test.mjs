// A secret, certificate or key that has failed to load must not open the door, and one that has loaded must not be shown.
import { randomBytes } from 'node:crypto'
import test from 'ava'
import { connect, listen, Mesh, Publisher, RpcClient, RpcServer, Subscriber } from 'weftnet'
import { identity, selfSigned } from '../helpers/certificates.mjs'
import { freePort, manager, pair } from '../helpers/fabric.mjs'

const own = selfSigned('own')
const tls = { ...identity(own), ca: own.cert }

test('an unset or empty secret, cert, key or ca is a TypeError at every entry point', async (t) => {
  const [owner, nobody] = [manager(t), '127.0.0.1:1']
  for (const open of [
    (options) => listen(freePort, options),
    (options) => connect(nobody, options),
    (options) => owner.listen(freePort, options),
    (options) => owner.connect(nobody, options),
    (options) => Mesh.listen(freePort, options),
    (options) => RpcServer.listen(freePort, {}, options),
    (options) => RpcClient.connect(nobody, options),
    (options) => Publisher.listen(freePort, options),
    (options) => Subscriber.connect(nobody, options),
  ]) {
    const refuses = (options, start) => t.throwsAsync(open(options), { instanceOf: TypeError, message: RegExp(start) })
    for (const unset of [undefined, null, '', Buffer.alloc(0)]) {
      const cause = 'is (undefined|null|empty): is an environment variable not set'
      await refuses({ secret: unset }, `^secret ${cause}`)
      await refuses(Object.create({ secret: unset }), `^secret ${cause}`)
      for (const part of Object.keys(tls)) await refuses({ tls: { ...tls, [part]: unset } }, `^tls.${part} ${cause}`)
    }
    await refuses(Promise.resolve({ secret: 'key' }), 'is an `await` missing')
    await refuses(new Map([['secret', 'key']]), 'not a Map')
  }
})

test('a secret, tls or admit that is given only in the address is a TypeError', async (t) => {
  const address = { host: '127.0.0.1', port: 0 }
  for (const [name, value] of Object.entries({ secret: undefined, tls: true, admit: () => false }))
    for (const open of [
      (extra) => listen({ ...address, ...extra }),
      (extra) => connect([{ ...address, ...extra }]),
      (extra) => Mesh.listen({ ...address, ...extra }),
      (extra) => RpcServer.listen({ ...address, ...extra }, {}),
      (extra) => RpcClient.connect({ ...address, ...extra }),
      (extra) => RpcClient.connect({ servers: [address], ...extra }),
      (extra) => Publisher.listen({ ...address, ...extra }),
      (extra) => Subscriber.connect({ ...address, ...extra }),
    ])
      await t.throwsAsync(open({ [name]: value }), { instanceOf: TypeError, message: RegExp(`^${name} is no part`) })
  const settings = { ...address, secret: 'key' }
  await (await RpcServer.listen(settings, {}, { secret: settings.secret })).close()
})

test('false means none, as undefined does for tls and admit', async (t) => {
  await pair(t, { secret: false, tls: undefined }, { admit: undefined })
  const [a, b] = await pair(t, { tls: { ...tls, cert: false, key: false } }, { tls: { ...tls, ca: false } })
  t.deepEqual([a.peerCertificate.subject, b.peerCertificate], ['CN=own', undefined])
})

test('a mesh obeys a secret and an admit that its options inherit', async (t) => {
  const owner = manager(t)
  const guarded = await Mesh.listen(freePort, Object.create({ manager: owner, secret: 'key', admit: () => false }))
  for (const [secret, code] of [
    [false, 'ERR_AUTH'],
    ['key', 'ERR_REJECTED'],
  ])
    await t.throwsAsync((await Mesh.listen(freePort, { manager: owner, secret })).peer(guarded.address), { code })
})

test("no secret, key or metadata is copied into Node's shared Buffer pool", async (t) => {
  const [secret, metadata] = [randomBytes(16).toString('hex'), randomBytes(16)]
  // Whatever is copied between the two lands in one of these pools, unless it fills a whole one.
  const before = Buffer.allocUnsafe(1).buffer
  await pair(t, { secret, metadata, tls })
  for (const pool of [before, Buffer.allocUnsafe(1).buffer])
    for (const hidden of [secret, metadata, own.key]) t.false(Buffer.from(pool).includes(hidden))
})
