import { once } from 'node:events'
import { createRequire } from 'node:module'
import test from 'ava'
import * as weftnet from 'weftnet'
import { resultOf } from '../helpers/child.mjs'
import { codeOf, freePort, manager, pair, seeded } from '../helpers/fabric.mjs'

const { connect, listen, ConnectionManager, WeftError } = weftnet

test('import and require give the same few things', (t) => {
  const required = createRequire(import.meta.url)('weftnet')
  const names = [
    'Connection',
    'ConnectionManager',
    'Listener',
    'Mesh',
    'Publisher',
    'RpcClient',
    'RpcServer',
    'Subscriber',
    'Subscription',
    'WeftError',
    'allocate',
    'connect',
    'decode',
    'describeToken',
    'encode',
    'fabricInfo',
    'lend',
    'listen',
    'methodsOf',
    'validated',
  ]
  t.deepEqual(Object.keys(required).toSorted(), names)
  t.like({ ...weftnet }, { ...required })
})

test('fabricInfo names the library, and tcp on loopback', (t) => {
  const { version, library, providers } = weftnet.fabricInfo()
  t.regex(version, /^\d+\.\d+$/)
  t.true(library.endsWith(process.env.WEFTNET_LIBFABRIC ?? 'libfabric.so.1'))
  t.true(
    providers.some(
      ({ provider, host, maxMessageSize }) => provider === 'tcp' && host === '127.0.0.1' && maxMessageSize > 0,
    ),
  )
})

test('IPv4, IPv6, names, wildcards and addresses as people type them all work', async (t) => {
  const owner = manager(t)
  for (const [listenAt, dial, seen] of [
    [' TCP://127.0.0.1:0 ', (port) => `\tTcp://127.0.0.1:${port}/\n`, '127.0.0.1'],
    ['[::1]:0', (port) => ({ host: '::1', port }), '::1'],
    ['127.0.0.1:0', (port) => `localhost:${port}`, '127.0.0.1'],
    [new URL('tcp://[::1]:0'), (port) => new URL(`tcp://[::1]:${port}`), '::1'],
    ['0.0.0.0:0', (port) => `127.0.0.3:${port}`, '127.0.0.3'],
    ['[::]:0', (port) => `[::1]:${port}`, '::1'],
    ['[::]:0', (port) => `127.0.0.1:${port}`, '127.0.0.1'],
  ]) {
    const listener = await owner.listen(listenAt)
    const [a, b] = [await owner.connect(dial(listener.address.port)), await listener.accept()]
    t.deepEqual(a.remoteAddress, { host: seen, port: listener.address.port, provider: 'tcp' })
    t.deepEqual(b.localAddress, a.remoteAddress)
    await listener.close()
  }
  for (const at of ['localhost:0', '0.0.0.0:0', '[::]:0'])
    t.truthy(await owner.connect((await owner.listen(at)).address))
})

test('an address prints as host:port, and is still plain data', async (t) => {
  const [a, b, listener, owner] = await pair(t)
  const { address: refused } = await t.throwsAsync(owner.listen(listener.address))
  const { port } = listener.address
  for (const address of [
    listener.address,
    a.remoteAddress,
    b.localAddress,
    a.stats().rails[0].remoteAddress,
    refused,
  ]) {
    t.is(`${address}`, `127.0.0.1:${port}`)
    t.deepEqual(structuredClone(address), { host: '127.0.0.1', port, provider: 'tcp' })
  }
})

test('habits from node:net are told what to use', async (t) => {
  const [a] = await pair(t)
  await t.throwsAsync(a.write('hello'), { instanceOf: TypeError, message: /use send/ })
  const warned = once(process, 'warning')
  a.on('data', () => {})
  t.regex((await warned)[0].message, /never emits 'data'.*'message'/)
  await a.close()
  await t.throwsAsync(a.receive(), { code: 'ERR_CLOSED', message: /the connection is closed/ })
})

test('localHost chooses the interface to leave by', async (t) => {
  const [, b] = await pair(t, { localHost: '127.0.0.9' }, {})
  t.is(b.remoteAddress.host, '127.0.0.9')
})

test('an option that a call would ignore is refused', async (t) => {
  const [a] = await pair(t)
  for (const [call, message] of [
    [() => a.receive({ timeout: 1 }), /'timeout': the options are timeoutMs, signal, tag$/],
    [() => a.receiveMany({ tag: 1 }), /'tag'/],
    [() => a.receiveInto(Buffer.alloc(1), { tag: 1 }), /'tag'/],
    [() => a.sendZeroCopy(Buffer.alloc(1), { timeoutMs: 1 }), /'timeoutMs': the options are tag, key$/],
    [() => a.close({ keepConnections: true }), /'keepConnections'/],
  ])
    await t.throwsAsync(call, { instanceOf: TypeError, message })
})

test('a bad address or option is a TypeError or RangeError that names it', async (t) => {
  const at = '127.0.0.1:1'
  for (const [call, instanceOf, message] of [
    [() => connect(9000), TypeError, /address.*9000/],
    [() => connect('localhost'), TypeError, /"localhost".*host:port/],
    [() => connect('::1:80'), TypeError, /brackets/],
    [() => connect('a\x1b[2J:1'), TypeError, /a\\u\{1b\}/],
    [() => connect('127.0.0.1:70000'), RangeError, /70000/],
    [() => connect('127.0.0.1:0'), RangeError, /port 0/],
    [() => connect({ host: '127.0.0.1', port: '80' }), TypeError, /address\.port/],
    [() => connect([]), RangeError, /addresses/],
    [() => connect(at, 'fast'), TypeError, /options/],
    [() => connect(at, { timeoutMs: -1 }), RangeError, /timeoutMs/],
    [() => connect(at, { signal: {} }), TypeError, /signal/],
    [() => connect(at, { localHost: 'no such' }), TypeError, /localHost/],
    [() => listen(at, { secrte: 'typo' }), TypeError, /secrte/],
    [() => listen(at, { secret: Buffer.alloc(2 << 20) }), RangeError, /secret/],
    [() => listen(at, { provider: 'tcp' }), TypeError, /ConnectionManager/],
    [() => listen(at, { protocol: 'udp' }), TypeError, /protocol/],
    [() => listen(at, { metadata: Buffer.alloc(4097) }), RangeError, /metadata/],
    [() => listen(at, { maxMessageSize: 2 ** 31 + 1 }), RangeError, /maxMessageSize/],
    [() => listen(at, { receiveWindowBytes: 0 }), RangeError, /receiveWindowBytes/],
    [() => listen(at, { sendBuffers: { count: 0, size: 100 } }), RangeError, /sendBuffers\.count/],
    [() => listen(at, { receiveBuffers: { count: 65_536, size: 1 << 20 } }), RangeError, /receiveBuffers.*1 GiB/],
    [() => listen(at, { admit: true }), TypeError, /admit/],
    [async () => new ConnectionManager({ spinMicroseconds: NaN }), RangeError, /spinMicroseconds/],
    [
      async () => new ConnectionManager({ sharedSendBuffers: { count: 1, size: 1 } }),
      RangeError,
      /sharedSendBuffers\.size/,
    ],
    [async () => weftnet.allocate(1.5), RangeError, /byteLength/],
  ]) {
    await t.throwsAsync(call, { instanceOf, message }, `${call}`)
  }
})

test('what the system refuses has its code, the address and the fix', async (t) => {
  const owner = manager(t)
  const { address } = await owner.listen(freePort)
  const gone = await owner.listen(freePort)
  await gone.close()
  for (const [call, code, message] of [
    [() => owner.listen(address), 'EADDRINUSE', /another port/],
    [() => owner.connect(gone.address), 'ECONNREFUSED', /listener is running/],
    [() => owner.listen({ host: '192.0.2.1', port: 1 }), 'EADDRNOTAVAIL', /not one of this host/],
    [() => owner.connect({ ...address, provider: 'verbs' }), 'ERR_NO_PROVIDER', /'verbs'.*weftnet info/],
    [() => owner.listen({ ...gone.address, provider: 'sockets' }), 'ERR_NO_PROVIDER', /use 'tcp'/],
    [() => owner.connect(address, { timeoutMs: 0 }), 'ETIMEDOUT', /0 ms/],
  ]) {
    const error = await t.throwsAsync(call, { instanceOf: WeftError, code, message })
    t.true(error.message.startsWith(`${error.address.host}:${error.address.port}: `))
  }
})

test('a missing libfabric is ERR_NO_LIBFABRIC, with the fix', async (t) => {
  const tryAll = async ({ listen, fabricInfo, tell }) => {
    const errors = [
      await listen('127.0.0.1:0').catch((error) => error),
      await (async () => fabricInfo())().catch((error) => error),
    ]
    await tell(errors.map(({ code, message }) => `${code} ${message}`))
  }
  for (const path of ['/nowhere/libfabric.so.1', 'libm.so.6']) {
    for (const line of await resultOf(t, tryAll, null, { env: { WEFTNET_LIBFABRIC: path } })) {
      t.regex(line, new RegExp(`^ERR_NO_LIBFABRIC cannot load ${path}.*WEFTNET_LIBFABRIC must be`))
    }
  }
})

test('no argument crashes it, or harms the connection', async (t) => {
  const [a, b, listener, owner] = await pair(t)
  const detached = new Uint8Array(8)
  structuredClone(detached.buffer, { transfer: [detached.buffer] })
  const hostile = new Proxy({}, { get: () => t.assert.nothing.throws })
  const plain = [
    undefined,
    null,
    NaN,
    -1,
    2 ** 53,
    0.5,
    1n,
    '',
    '\0',
    Symbol(),
    true,
    {},
    [],
    [[]],
    [null],
    () => {},
    hostile,
    detached,
  ]
  const odd = [
    Object.create(Uint8Array.prototype),
    new DataView(new ArrayBuffer(3)),
    new SharedArrayBuffer(9),
    owner.allocate(0).data,
    owner.allocate(200_000).data,
    Buffer.alloc(32),
  ]
  const values = [...plain, ...odd]
  const random = seeded(3)
  const any = () => values[random(values.length)]
  const options = () => ({
    [['tag', 'key', 'signal', 'remoteOffset', 'onProgress'][random(5)]]: any(),
    timeoutMs: random(4) ? 1 : undefined,
  })
  const methods = [
    ...['send', 'trySend', 'sendZeroCopy', 'flush', 'receiveInto', 'expose', 'read', 'write'].map((name) =>
      a[name].bind(a),
    ),
    ...['allocate', 'register'].map((name) => owner[name].bind(owner)),
    () => listener.accept({ timeoutMs: 0, signal: any() }),
    (first) => a.receive({ timeoutMs: 0, tag: first }),
    weftnet.describeToken,
  ]
  b.on('message', () => {})
  for (let round = 0; round < 20_000; round++) {
    const call = async () => methods[random(methods.length)](any(), random(2) ? any() : options(), options())
    call().catch((error) => t.notRegex(`${error?.message}`, /panic/))
  }
  await a.flush()
  t.is(await codeOf(a.close()), 'resolved')
  t.is(b.stats().messagesReceived, a.stats().messagesSent)
})
