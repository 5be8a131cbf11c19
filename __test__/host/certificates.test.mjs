// Certificates are judged as node:tls judges them, as a listener's and as a caller's. Each difference is listed here.
import { once } from 'node:events'
import nodeTls from 'node:tls'
import test from 'ava'
import { identity, LOCAL, selfSigned, signed } from '../helpers/certificates.mjs'
import { freeFabricPort, manager } from '../helpers/fabric.mjs'

const CA = 'basicConstraints=critical,CA:TRUE'
const NO_CA = `basicConstraints=CA:FALSE\n${LOCAL}`
const UNKNOWN = '1.2.3.4=critical,ASN1:NULL'
const [PAST, FUTURE] = [{ years: [2020, 2021] }, { years: [2110, 2120] }]
const PSS = '-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:'

const [OK, UNTRUSTED, EXPIRED, EARLY] = [/^accepted$/, /is not trusted/, /has expired/, /is not valid yet/]
const [PURPOSE, NO_AUTHORITY, CONSTRAINED] = [/not allow this use/, /no authority/, /pathlen or nameConstraints/]
const [ALGORITHM, EXTENSION, NAME] = [/signed in a way that is not supported/, /critical extension/, /match the name/]

let made = 0
const make = (by, options) => signed(`made-${made++}`, by, options)
const authority = (by, options) => make(by, { extensions: CA, ...options })
const usualRoot = authority()
const other = selfSigned('other')

/** The first certificate is the peer's own, and the rest are its chain. */
const peer = (sent, trusted) => ({
  cert: sent.map(({ cert }) => cert).join(''),
  key: sent[0].key,
  ca: trusted.map(({ cert }) => cert).join(''),
})
const ofLeaf = (options) => () => peer([make(usualRoot, options)], [usualRoot])
const leafWith = (extensions) => ofLeaf({ extensions: `${LOCAL}\n${extensions}` })
const pinned = (by, options) => () => {
  const leaf = make(by, options)
  return peer([leaf], [leaf])
}
const ofRoot = (options, leafOptions) => () => {
  const root = authority(undefined, options)
  return peer([make(root, leafOptions)], [root])
}
const rootWith = (extensions, leafOptions) => ofRoot({ extensions: `${CA}\n${extensions}` }, leafOptions)
/** `arrange` gets a leaf, its intermediate and their root. */
const ofThree =
  (middleOptions, rootOptions, arrange = (leaf, middle, root) => peer([leaf, middle], [root])) =>
  () => {
    const root = rootOptions ? authority(undefined, rootOptions) : usualRoot
    const middle = authority(root, middleOptions)
    return arrange(make(middle), middle, root)
  }
const bothInCa = (leaf, middle, root) => peer([leaf], [middle, root])
const renewed = (order) => () => {
  const old = authority(undefined, PAST)
  return peer([make(old), old], order([old, authority(undefined, { renews: old })]))
}
/** A signature that was made for a certificate with `CA:FALSE`, under a copy of it that says `CA:TRUE`. */
const withFlagChanged = () => {
  const { cert, ...rest } = leafWith('basicConstraints=DER:3003010100')()
  const der = Buffer.from(cert.split('-----')[2], 'base64')
  der[der.indexOf('04053003010100', 'hex') + 6] = 0xff
  const lines = der.toString('base64').replace(/.{1,64}/g, '$&\n')
  return { ...rest, cert: `-----BEGIN CERTIFICATE-----\n${lines}-----END CERTIFICATE-----\n` }
}

/** Each row has a name, what makes its files, the verdict on a listener and, if it differs, the verdict on a caller. */
const AS_NODE = [
  ['a usual leaf', ofLeaf(), OK],
  ['a leaf of another root', () => peer([make(other)], [usualRoot]), UNTRUSTED],
  ['a leaf that sends its own root', () => peer([make(other), other], [usualRoot]), UNTRUSTED],
  [
    'a root of the same name',
    () => peer([make(authority(undefined, { subject: usualRoot.name }))], [usualRoot]),
    UNTRUSTED,
  ],
  ['an expired leaf', ofLeaf(PAST), EXPIRED],
  ['a leaf with CA:TRUE', leafWith(CA), OK],
  ['a leaf with CA:TRUE and a pathlen', leafWith(`${CA},pathlen:0`), OK],
  [
    'a leaf with CA:TRUE of another root',
    () => peer([make(other, { extensions: `${CA}\n${LOCAL}` })], [usualRoot]),
    UNTRUSTED,
  ],
  ['a leaf whose CA flag was changed after signing', withFlagChanged, UNTRUSTED],
  ['a leaf for servers', leafWith('extendedKeyUsage=serverAuth'), OK, PURPOSE],
  ['a leaf for clients', leafWith('extendedKeyUsage=clientAuth'), PURPOSE, OK],
  ['a leaf for any purpose', leafWith('extendedKeyUsage=anyExtendedKeyUsage'), PURPOSE],
  ['a leaf for Netscape clients', leafWith('nsCertType=client'), PURPOSE, OK],
  ['a leaf whose key signs', leafWith('keyUsage=critical,digitalSignature'), OK],
  ['a leaf whose key signs only certificates', leafWith('keyUsage=keyCertSign'), PURPOSE],
  ['a leaf with an unknown critical extension', leafWith(UNKNOWN), EXTENSION],
  ['a leaf with another name', ofLeaf({ extensions: 'subjectAltName=DNS:elsewhere' }), NAME, OK],
  ['a pinned leaf', pinned(undefined, { extensions: NO_CA }), OK],
  ['a pinned leaf with CA:TRUE', pinned(undefined, { extensions: `${CA}\n${LOCAL}` }), OK],
  ['a pinned leaf that has expired', pinned(undefined, PAST), EXPIRED],
  ['a pinned leaf that is not valid yet', pinned(undefined, FUTURE), EARLY],
  [
    'a pinned CA:TRUE for clients',
    pinned(undefined, { extensions: `${CA}\n${LOCAL}\nextendedKeyUsage=clientAuth` }),
    PURPOSE,
    OK,
  ],
  ['a pinned leaf with another name', pinned(undefined, { extensions: 'subjectAltName=DNS:elsewhere' }), NAME, OK],
  ['a root with CA:FALSE', ofRoot({ extensions: NO_CA }), NO_AUTHORITY],
  ['a root with no basicConstraints', ofRoot({ extensions: LOCAL }), NO_AUTHORITY],
  ['a root with only keyCertSign', ofRoot({ extensions: 'keyUsage=keyCertSign' }), OK],
  ['a root of version 1', ofRoot({ isVersion1: true }), OK],
  ['a root without keyCertSign', rootWith('keyUsage=digitalSignature'), NO_AUTHORITY],
  ['a root for servers', rootWith('extendedKeyUsage=serverAuth'), OK, PURPOSE],
  ['a root with an unknown critical extension', rootWith(UNKNOWN), EXTENSION],
  ['a root with critical policies', rootWith('certificatePolicies=critical,1.2.3.4'), OK],
  ['an expired root', ofRoot(PAST), EXPIRED],
  ['a root that is not valid yet', ofRoot(FUTURE), EARLY],
  ['an expired root before its renewal', renewed((both) => both), OK],
  ['an expired root after its renewal', renewed((both) => both.reverse()), OK],
  ['a root with pathlen 0', ofRoot({ extensions: `${CA},pathlen:0` }), OK],
  ['a root with pathlen 0 and an intermediate', ofThree({}, { extensions: `${CA},pathlen:0` }), CONSTRAINED],
  ['a root with pathlen 1 and an intermediate', ofThree({}, { extensions: `${CA},pathlen:1` }), OK],
  ['a root that permits the name', rootWith('nameConstraints=critical,permitted;DNS:localhost'), OK],
  ['a root that permits another name', rootWith('nameConstraints=permitted;DNS:elsewhere'), CONSTRAINED],
  ['a root that excludes the address', rootWith('nameConstraints=excluded;IP:127.0.0.0/255.0.0.0'), CONSTRAINED],
  [
    'a leaf with CA:TRUE outside the constraints',
    rootWith('nameConstraints=permitted;DNS:elsewhere', { extensions: `${CA}\n${LOCAL}` }),
    CONSTRAINED,
  ],
  ['a missing intermediate', ofThree({}, undefined, (leaf, _, root) => peer([leaf], [root])), UNTRUSTED],
  [
    'a chain out of order',
    ofThree({}, undefined, (leaf, middle, root) => peer([leaf, root, other, middle], [root])),
    OK,
  ],
  ['an expired intermediate', ofThree(PAST), EXPIRED],
  ['an intermediate that is not valid yet', ofThree(FUTURE), EARLY],
  ['an intermediate with CA:FALSE', ofThree({ extensions: NO_CA }), NO_AUTHORITY],
  ['an intermediate without keyCertSign', ofThree({ extensions: `${CA}\nkeyUsage=cRLSign` }), NO_AUTHORITY],
  ['an intermediate for clients', ofThree({ extensions: `${CA}\nextendedKeyUsage=clientAuth` }), PURPOSE, OK],
  ['an intermediate in ca beside its root', ofThree({}, undefined, bothInCa), OK],
  ['an intermediate in ca beside its expired root', ofThree({}, PAST, bothInCa), EXPIRED],
  [
    'an intermediate in ca beside a root with pathlen 0',
    ofThree({}, { extensions: `${CA},pathlen:0` }, bothInCa),
    CONSTRAINED,
  ],
  [
    'a root among the public ones',
    () => peer([make(usualRoot)], [...nodeTls.rootCertificates.map((cert) => ({ cert: `${cert}\n` })), usualRoot]),
    OK,
  ],
  ['P-256 with SHA-512', ofLeaf({ digest: 'sha512' }), OK],
  ['P-384 with SHA-512', ofRoot({ key: 'p384' }, { key: 'p384', digest: 'sha512' }), OK],
  ['P-521', ofRoot({ key: 'p521' }, { key: 'p521' }), OK],
  ['Ed25519', ofRoot({ key: 'ed25519' }, { key: 'ed25519' }), OK],
  ['RSA with PSS and SHA-512', ofRoot({ key: 'rsa' }, { key: 'rsa', digest: 'sha512', signing: `${PSS}digest` }), OK],
  ['a root that has signed itself with SHA-1', ofRoot({ digest: 'sha1' }), OK],
]

const UNLIKE_NODE = [
  // node:tls accepts these only with `allowPartialTrustChain`.
  ['a pinned leaf that an authority has signed', pinned(usualRoot, { extensions: NO_CA }), OK],
  ['an intermediate alone in ca', ofThree({}, undefined, (leaf, middle) => peer([leaf], [middle])), OK],
  ['an expired intermediate alone in ca', ofThree(PAST, undefined, (leaf, middle) => peer([leaf], [middle])), EXPIRED],
  [
    'a leaf that a pinned leaf has signed',
    ofThree({ extensions: NO_CA }, undefined, (leaf, middle) => peer([leaf, middle], [middle])),
    NO_AUTHORITY,
  ],
  // node:tls accepts these, or did before Node 24.
  ['a name that is only a CN', ofLeaf({ subject: 'localhost', extensions: 'basicConstraints=CA:FALSE' }), NAME, OK],
  ['an intermediate of version 1', ofThree({ isVersion1: true }), /X.509 version 1/],
  ['a leaf with critical policies', leafWith('certificatePolicies=critical,1.2.3.4'), EXTENSION],
  ['SHA-1', ofLeaf({ digest: 'sha1' }), ALGORITHM],
  ['a root with 1,024 bits of RSA', ofRoot({ key: 'rsa:1024' }), ALGORITHM],
  ['an intermediate with 1,024 bits of RSA', ofThree({ key: 'rsa:1024' }), ALGORITHM],
  ['PSS with a long salt', ofRoot({ key: 'rsa' }, { signing: `${PSS}max` }), ALGORITHM],
  ['a root whose key is for PSS alone', ofRoot({ key: 'rsa-pss' }), ALGORITHM],
  ['a root with Ed448', ofRoot({ key: 'ed448' }), ALGORITHM],
]

/** The options of the listener and of the dialler: first with the peer as the listener, and then with it as the caller. */
const inBothRoles = ({ ca, ...own }) => [
  [own, { ca, servername: 'localhost' }],
  [
    { ...identity(other), ca },
    { ...own, ca: other.cert, servername: 'localhost' },
  ],
]

async function verdictOf(owner, [listening, dialling]) {
  try {
    const listener = await owner.listen(freeFabricPort, { tls: listening })
    await owner.connect(listener.address, { tls: dialling })
    return 'accepted'
  } catch (error) {
    // An end may see for itself that its certificate cannot be used.
    if (error.code === 'ERR_AUTH' || error.message.startsWith('tls.cert ')) return error.message
    throw error
  }
}

async function nodeAccepts([listening, dialling]) {
  const greet = (socket) => socket.on('error', () => {}).end('hello')
  const server = nodeTls.createServer({ ...listening, requestCert: 'ca' in listening }, greet).listen(0, '127.0.0.1')
  await once(server, 'listening')
  const socket = nodeTls.connect(server.address().port, '127.0.0.1', dialling)
  const isGreeted = await new Promise((resolve) => {
    socket.on('data', () => resolve(true)).on('close', () => resolve(false))
    socket.on('error', () => {})
  })
  socket.destroy()
  server.close()
  return isGreeted
}

for (const row of [...AS_NODE, ...UNLIKE_NODE]) {
  const [name, makeFiles, ...verdicts] = row
  test(name, async (t) => {
    const owner = manager(t)
    for (const [index, ends] of inBothRoles(makeFiles()).entries()) {
      const [expected, role] = [verdicts[index] ?? verdicts[0], ["a listener's", "a caller's"][index]]
      t.regex(await verdictOf(owner, ends), expected, role)
      if (AS_NODE.includes(row)) t.is(await nodeAccepts(ends), expected === OK, `node:tls, on ${role}`)
    }
  })
}

test("an end's own certificate or key that cannot be used is a TypeError that says why", async (t) => {
  for (const [options, message] of [
    [{ isVersion1: true }, /tls.cert .*X.509 version 1/],
    [{ key: 'rsa:1024' }, /tls.key cannot be used.*2,048/],
    [{ key: 'rsa-pss' }, /tls.key cannot be used/],
    [{ key: 'ed448' }, /tls.key cannot be used/],
  ]) {
    const listening = manager(t).listen(freeFabricPort, { tls: identity(make(usualRoot, options)) })
    await t.throwsAsync(listening, { instanceOf: TypeError, message })
  }
})
