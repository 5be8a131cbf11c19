// `tls`: what crosses the wire, what someone on the path can do, and certificates as people have them.
import { randomBytes, X509Certificate } from 'node:crypto'
import { once } from 'node:events'
import test from 'ava'
import { Mesh } from 'weftnet'
import { identity, openssl, selfSigned, signed } from '../helpers/certificates.mjs'
import { finish, listening, start } from '../helpers/command.mjs'
import { freeFabricPort, MiB, manager, pair, pattern, readAll, until } from '../helpers/fabric.mjs'
import { feed, served } from '../helpers/patterns.mjs'
import { alterMessages, relay } from '../helpers/relay.mjs'

const BY_SECRET = { tls: true, secret: 'the secret' }
const authority = selfSigned('authority')
const server = signed('server', authority)
const client = signed('client', authority, { key: 'ed25519' })
const trust = { ca: authority.cert }

/** Sends `content` in every way that there is, and checks that it has arrived. */
async function useEveryPath(t, owner, a, b, content) {
  const [source, placed, read, written] = [0, 1, 2, 3].map(() => owner.allocate(content.length).data)
  source.set(content)
  for (const size of [0, 1, 100, 207, 208, 209, 5000, MiB, content.length]) {
    a.send(content.subarray(0, size))
    t.true((await b.receive()).data.equals(content.subarray(0, size)))
  }
  await Promise.all([b.receiveInto(placed), a.sendZeroCopy(source)])
  await Promise.all([b.read(a.expose(source, 'read').token, read), a.write(b.expose(written, 'write').token, source)])
  t.true([placed, read, written].every((copy) => copy.equals(content)))
}

test('a relay sees nothing of messages, metadata, remote memory or certificates, and without tls sees them', async (t) => {
  const [marker, owner] = [randomBytes(12), manager(t)]
  const [content, metadata] = [Buffer.alloc(2 * MiB + 8, marker), randomBytes(12)]
  const serials = [server, client].map(({ cert }) => Buffer.from(new X509Certificate(cert).serialNumber, 'hex'))
  for (const [listenWith, dialWith, isSeen] of [
    [{}, {}, true],
    [BY_SECRET, BY_SECRET, false],
    [{ tls: { ...identity(server), ...trust } }, { tls: { ...identity(client), ...trust } }, false],
  ]) {
    const listener = await owner.listen(freeFabricPort, { ...listenWith, metadata })
    const rails = [await relay(t, listener.address), await relay(t, listener.address)]
    const a = await owner.connect(
      rails.map(({ address }) => address),
      { ...dialWith, metadata },
    )
    const b = await listener.accept()
    await useEveryPath(t, owner, a, b, content)
    await useEveryPath(t, owner, b, a, content)
    t.deepEqual([a.peerMetadata, b.peerMetadata], [metadata, metadata])
    for (const way of ['sent', 'answered']) {
      const wire = Buffer.concat(rails.flatMap((rail) => rail[way]))
      t.deepEqual(
        [marker, metadata, ...serials].map((bytes) => wire.includes(bytes)),
        [isSeen, isSeen, false, false],
      )
    }
    await a.close()
  }
})

test('it works on shared memory, on shared and tiny pools, in a mesh, and under both patterns', async (t) => {
  const [pool, tiny] = [
    { count: 8, size: 70_000 },
    { count: 1, size: 64 },
  ]
  for (const [options, setting] of [
    [{}, { over: 'shm', rails: 2 }],
    [
      { sendBuffers: 'shared', receiveBuffers: 'shared' },
      { sharedSendBuffers: pool, sharedReceiveBuffers: pool },
    ],
    [{ receiveBuffers: tiny }, {}],
  ]) {
    const [a, b, , owner] = await pair(t, { ...BY_SECRET, ...options }, undefined, setting)
    await useEveryPath(t, owner, a, b, pattern(options.receiveBuffers === tiny ? 200_000 : 2 * MiB))
  }
  const member = { manager: manager(t), tls: { ...identity(server), ...trust } }
  const members = [await Mesh.listen(freeFabricPort, member), await Mesh.listen(freeFabricPort, member)]
  t.is((await members[0].peer(members[1].address)).peerCertificate.subject, 'CN=server')

  const whoAmI = (_, { peerCertificate }) => peerCertificate.subject
  const [caller] = await served(t, { whoAmI }, { tls: member.tls }, { tls: { ...identity(client), ...trust } })
  t.is(await caller.call('whoAmI'), 'CN=client')
  const [publisher, subscriber] = await feed(t, BY_SECRET, BY_SECRET)
  const subscription = await subscriber.subscribe('news')
  await publisher.publish('news', 'sealed')
  t.is(`${(await subscription.receive()).data}`, 'sealed')
})

function flip(at) {
  return ([first, second, third]) => {
    second[second.length + at] ^= 1
    return [first, second, third]
  }
}

for (const [name, alter, delivered] of [
  ['flipped in its content', flip(-40), 1],
  ['flipped in its tag', flip(-1), 1],
  ['dropped', ([first, , third]) => [first, third], 1],
  ['replayed', ([first, second, third]) => [first, first, second, third], 1],
  ['reordered', ([first, second, third]) => [second, first, third], 0],
]) {
  for (const resumeTimeoutMs of [0, 10_000]) {
    test(`a page that is ${name} ends its rail and is never delivered${resumeTimeoutMs ? ', and is sent anew' : ''}`, async (t) => {
      const [owner, options] = [manager(t), { ...BY_SECRET, resumeTimeoutMs, peerTimeoutMs: 0 }]
      const listener = await owner.listen(freeFabricPort, options)
      let change = (chunk) => chunk
      const path = await relay(t, listener.address, (chunk) => change(chunk))
      const [a, b] = [await owner.connect(path.address, options), await listener.accept()]
      for (const end of [a, b]) end.closed.then(() => {})
      change = alterMessages(3, alter)
      const messages = [1, 2, 3].map((seed) => pattern(100, seed))
      for (const message of messages) {
        const before = path.sent.length
        await a.send(message)
        await until(() => path.sent.length > before)
      }
      if (resumeTimeoutMs) await a.close()
      const { error } = await b.closed
      t.deepEqual(
        (await b.receiveMany().catch(() => [])).map(({ data }) => data),
        messages.slice(0, error ? delivered : 3),
      )
      if (resumeTimeoutMs) t.deepEqual([error, b.stats().rails[0].redials], [undefined, 1])
      else t.regex(`${error.code} ${error.message}`, /^ECONNRESET .*a page was altered, lost or repeated/)
    })
  }
}

test('a relay that lets a page trickle cannot keep its rail alive', async (t) => {
  const owner = manager(t)
  const listener = await owner.listen(freeFabricPort, { ...BY_SECRET, peerTimeoutMs: 300 })
  let change = (chunk) => chunk
  const path = await relay(t, listener.address, (chunk) => change(chunk))
  const [a, b] = [await owner.connect(path.address, BY_SECRET), await listener.accept()]
  // Each heartbeat of the dialler's lets a few more bytes through.
  let held = Buffer.alloc(0)
  change = (chunk) => {
    const all = Buffer.concat([held, chunk])
    held = all.subarray(20)
    return all.subarray(0, 20)
  }
  a.send(pattern(200_000))
  const [{ error }] = await Promise.all([b.closed, a.closed])
  t.is(error.code, 'ETIMEDOUT')
})

test('no change to a byte that the dialler sends gets an end to talk in clear, or to take a changed hello', async (t) => {
  const [owner, metadata] = [manager(t), randomBytes(12)]
  const listener = await owner.listen(freeFabricPort, { tls: identity(server), metadata })
  const clearFlags = (chunk) =>
    chunk.includes('WEFT') ? chunk.fill(0, chunk.indexOf('WEFT') + 6, chunk.indexOf('WEFT') + 7) : chunk
  // The greeting's nonce, ClientHello, Finished and HELLO.
  const flipLastByteOf = (wanted) => (chunk, index) =>
    index === wanted ? chunk.fill(chunk.at(-1) ^ 1, chunk.length - 1) : chunk
  for (const alter of [clearFlags, ...[0, 1, 2, 3].map(flipLastByteOf)]) {
    const path = await relay(t, listener.address, alter)
    await t.throwsAsync(owner.connect(path.address, { tls: trust, metadata }), { code: 'ERR_AUTH' })
    t.false(Buffer.concat([...path.sent, ...path.answered]).includes(metadata))
  }
  t.is(owner.stats().connectionsOpened, 0)
})

test('each mismatch and each fault of a certificate is ERR_AUTH at both ends, and says which', async (t) => {
  const [owner, stranger] = [manager(t), selfSigned('stranger')]
  const serving = (options) => ({ tls: identity(signed('faulty', authority, options)) })
  const [usual, demanding] = [{ tls: identity(server) }, { tls: { ...identity(server), ...trust } }]
  const expired = identity(signed('expired', authority, { years: [2020, 2021] }))
  const expiredAuthority = identity(
    signed('old', authority, { years: [2020, 2021], extensions: 'basicConstraints=CA:TRUE' }),
  )
  for (const [listenWith, dialWith, message] of [
    [BY_SECRET, { secret: BY_SECRET.secret }, /only one end has tls/],
    [{ secret: BY_SECRET.secret }, BY_SECRET, /only one end has tls/],
    [BY_SECRET, { tls: true, secret: 'another' }, /secrets differ/],
    [{ ...usual, secret: 'one' }, { tls: trust, secret: 'another' }, /secrets differ/],
    [{ ...usual, secret: BY_SECRET.secret }, BY_SECRET, /one end's tls has certificates/],
    [usual, { tls: { ca: stranger.cert } }, /listener's certificate is not trusted/],
    [{ tls: identity(stranger) }, { tls: trust }, /listener's certificate is not trusted/],
    [{ tls: expired }, { tls: trust }, /listener's certificate has expired/],
    [{ tls: expiredAuthority }, { tls: { ca: expiredAuthority.cert } }, /listener's certificate has expired/],
    [serving({ years: [2110, 2120] }), { tls: trust }, /listener's certificate is not valid yet/],
    [serving({ extensions: 'subjectAltName=DNS:elsewhere.invalid' }), { tls: trust }, /does not match the name/],
    [{ tls: identity(stranger) }, { tls: { ca: stranger.cert, servername: 'other' } }, /does not match the name/],
    [serving({ extensions: 'extendedKeyUsage=clientAuth' }), { tls: trust }, /extendedKeyUsage/],
    [demanding, { tls: { ...trust, key: client.key, cert: client.cert.repeat(7) } }, /chain of more than 6/],
    [serving({ digest: 'sha1' }), { tls: trust }, /signed in a way that is not supported/],
    [demanding, { tls: trust }, /caller's certificate is missing/],
    [demanding, { tls: { ...identity(stranger), ...trust } }, /caller's certificate is not trusted/],
    [demanding, { tls: { ...expired, ...trust } }, /caller's certificate has expired/],
  ]) {
    const listener = await owner.listen(freeFabricPort, listenWith)
    const rejected = once(listener, 'rejected')
    await t.throwsAsync(owner.connect(listener.address, { ...dialWith, retry: true }), { code: 'ERR_AUTH', message })
    t.regex((await rejected)[0].message, message)
  }
})

test('PEM works as people save it, and each end sees the certificate that the other has proved', async (t) => {
  const intermediate = signed('intermediate', authority, { key: 'rsa', extensions: 'basicConstraints=CA:TRUE' })
  const names = Array.from({ length: 500 }, (_, index) => `DNS:host-${index}.example.invalid`)
  // Its chain takes several pages.
  const leaf = signed('leaf', intermediate, { key: 'rsa', extensions: `subjectAltName=${names},IP:127.0.0.1` })
  const chain = leaf.cert + intermediate.cert
  const own = selfSigned('own')
  for (const [tls, ca] of [
    [{ cert: chain, key: leaf.key }, authority.cert],
    [{ cert: chain, key: openssl('rsa -traditional', leaf.key) }, own.cert + authority.cert],
    [{ cert: leaf.key + chain, key: leaf.key + chain }, authority.cert],
    [{ cert: own.cert, key: openssl('ec', own.key) }, own.cert],
  ]) {
    for (const save of [
      (text) => text,
      (text) => Buffer.from(text.replaceAll('\n', '\r\n')),
      (text) => `\ufeff${text.slice(text.indexOf('-----')).trim()}`,
      (text) => text.replace(/^/gm, '    '),
      (text) => text.replaceAll('\n-----BEGIN', '-----BEGIN'),
      (text) => text.replaceAll('-----BEGIN', '\ufeff-----BEGIN'),
      (text) => `${authority.cert.replace(/^/gm, '# ')}\n${text}`,
      (text) => `Bag Attributes\n    friendlyName: Zoë\n\n${text}\n\n# the end\n`,
    ]) {
      const [saved, admitted] = [{ tls: { cert: save(tls.cert), key: save(tls.key), ca: save(ca) } }, []]
      const [a, b] = await pair(t, saved, { ...saved, admit: ({ certificate }) => admitted.push(certificate) > 0 })
      const expected = new X509Certificate(tls.cert).fingerprint256
      for (const seen of [a.peerCertificate, b.peerCertificate, ...admitted]) t.is(seen.fingerprint256, expected)
    }
  }
  const [a, b] = await pair(t, { tls: { ...trust, servername: 'localhost' } }, { tls: identity(server) })
  // The longest name makes the longest ClientHello, which must fit one page.
  const servername = `${'n'.repeat(62)}.`.repeat(4).concat('a')
  const longNamed = signed('long-named', authority, { extensions: `subjectAltName=DNS:${servername}` })
  await pair(t, { tls: { ...trust, servername } }, { tls: identity(longNamed) })
  const [c] = await pair(t, BY_SECRET)
  t.deepEqual([a.peerCertificate.subject, b.peerCertificate, c.peerCertificate], ['CN=server', undefined, undefined])
})

test('options that cannot work are a TypeError that names the part, and shows no key', async (t) => {
  const owner = manager(t)
  const [listen, dial] = [
    (tls) => owner.listen(freeFabricPort, { tls }),
    (tls) => owner.connect('127.0.0.1:1', { tls }),
  ]
  for (const [open, tls, message] of [
    [listen, true, /needs a secret/],
    [dial, true, /needs a secret/],
    [listen, server.key, /tls must be true, or an object/],
    [listen, trust, /it needs tls.cert and tls.key/],
    [dial, identity(client), /tls.ca is needed/],
    [listen, { cert: server.cert }, /given together/],
    [listen, { ...identity(server), pfx: '' }, /unknown option 'pfx'/],
    [listen, { cert: server.certFile, key: server.key }, /tls.cert holds no certificate: it must be PEM text/],
    [listen, { cert: server.key, key: server.cert }, /tls.cert holds no certificate/],
    [listen, { cert: server.cert, key: Buffer.from(server.key, 'utf16le') }, /tls.key holds no private key.*UTF-8/],
    [listen, { cert: server.cert, key: server.key.slice(0, -40) }, /tls.key is damaged/],
    [listen, { cert: server.cert, key: client.key }, /tls.key is not the key of the first certificate/],
    [listen, { cert: server.cert, key: openssl('pkey -aes128 -passout pass:word', server.key) }, /passphrase/],
    [listen, { cert: server.cert, key: openssl('ec -aes128 -passout pass:word', server.key) }, /passphrase/],
    [dial, { ca: `${authority.cert}${authority.cert.replace(/\n.{64}/, '')}` }, /certificate 2 in tls.ca is malformed/],
    [dial, { ca: `${authority.cert}# the end${client.cert}` }, /tls.ca is damaged/],
    [dial, { ca: authority.cert + client.cert.slice(client.cert.indexOf('MII')) }, /tls.ca is damaged/],
    [dial, { ca: authority.cert.replaceAll('\n', '\\n') }, /tls.ca is damaged.*line break/],
    [dial, { ca: authority.cert + Buffer.from(client.cert, 'utf16le') }, /a part of tls.ca is DER or UTF-16/],
    [dial, { ca: authority.cert + openssl('x509 -trustout', client.cert) }, /tls.ca has a TRUSTED CERTIFICATE section/],
    [dial, { ...trust, servername: 'no name' }, /tls.servername/],
  ]) {
    const error = await t.throwsAsync(open(tls), { instanceOf: TypeError, message })
    t.false(error.message.includes(server.key.split('\n')[1].slice(-20)))
  }
  await t.throwsAsync(owner.listen(freeFabricPort, { ...BY_SECRET, protocol: 'raw' }), { code: 'ERR_CAPABILITY' })
})

test('a close loses nothing', async (t) => {
  const [a, b] = await pair(t, BY_SECRET)
  const reading = readAll(b)
  for (let index = 0; index < 3000; index++) a.send(pattern(index, index))
  await a.close()
  t.is((await reading).length, 3000)
})

test('the command takes --tls, --cert, --key and --ca', async (t) => {
  const files = ({ certFile, keyFile }) => `--cert ${certFile} --key ${keyFile} --ca ${authority.certFile}`
  for (const [listenWith, dialWith] of [
    ['--tls', '--tls'],
    [files(server), `${files(client)} --servername localhost`],
  ]) {
    const [receiving, address] = await listening(t, `cat ${listenWith}`, { WEFTNET_SECRET: 'word' })
    const plain = await finish(start(t, `cat ${address}`, { WEFTNET_SECRET: 'word' }))
    t.regex(`${plain.code} ${plain.stderr}`, /^1 .*only one end has tls/)
    const sending = start(t, `cat ${address} ${dialWith}`, { WEFTNET_SECRET: 'word' })
    sending.stdin.end('sealed')
    const [received, sent] = await Promise.all([finish(receiving), finish(sending)])
    t.deepEqual([`${received.stdout}`, received.code, sent.code], ['sealed', 0, 0])
  }
  const wrong = await finish(start(t, `cat 127.0.0.1:1 --ca ${server.keyFile}`))
  t.regex(`${wrong.code} ${wrong.stderr}`, /^2 .*--ca holds no certificate/)
  const pasted = await finish(start(t, `cat 127.0.0.1:1 --key=${server.key.replaceAll(' ', '_')}`))
  t.regex(pasted.stderr, /^weftnet: --key takes the path of a file, not its contents\n/)
})
