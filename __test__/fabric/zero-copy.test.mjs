import { Worker } from 'node:worker_threads'
import test from 'ava'
import { resultOf } from '../helpers/child.mjs'
import {
  codeOf,
  fabricProvider,
  freePort,
  hasDevice,
  isPending,
  MiB,
  manager,
  numbered,
  pair,
  pattern,
  readAll,
  seeded,
  sleep,
  until,
} from '../helpers/fabric.mjs'

function regionWith(owner, bytes) {
  const region = owner.allocate(bytes.length)
  region.data.set(bytes)
  return region
}

test('all ways of sending share one order', async (t) => {
  const [a, b, , owner] = await pair(t, { receiveWindowBytes: 500_000 })
  const { data } = regionWith(owner, pattern(MiB))
  const [random, expected, reading] = [seeded(1), [], readAll(b)]
  for (let index = 0; index < 120; index++) {
    const [head, body] = [numbered(index, 5), data.subarray(index, index + [0, 100, 20_000, 300_000][random(4)])]
    const way = random(4)
    if (way === 0) a.send([head, body])
    else if (way === 1) a.sendZeroCopy([head, body, head, body])
    else if (way === 2) a.sendZeroCopy(body)
    else await a.acquireBuffer().then((buffer) => void buffer.send(head.copy(buffer.data)))
    expected.push(Buffer.concat([[head, body], [head, body, head, body], [body], [head]][way]))
  }
  await a.close()
  t.deepEqual(
    (await reading).map((message, index) => message.equals(expected[index])),
    Array(120).fill(true),
  )
})

test('a large message from a Region lands in a Region, and a device takes it through no buffer of ours', async (t) => {
  // With no device to write it, it comes in pages. Pages this small take 30,000 headers.
  const tiny = { count: 2, size: 64 }
  const [a, b, , owner] = await pair(t, { sendBuffers: tiny, receiveBuffers: tiny })
  const [source, targets] = [
    regionWith(owner, pattern(2 * MiB)),
    [0, 1, 2].map(() => owner.allocate(2 * MiB).data.subarray(8)),
  ]
  const receives = targets.map((target) => b.receiveInto(target))
  await Promise.all([0, 1, 2].map((tag) => a.sendZeroCopy(source.data.subarray(tag, tag + 1_500_000), { tag })))
  t.deepEqual(
    await Promise.all(receives),
    [0, 1, 2].map((tag) => ({ byteLength: 1_500_000, tag })),
  )
  t.true(
    targets.every((target, tag) => target.subarray(0, 1_500_000).equals(source.data.subarray(tag, tag + 1_500_000))),
  )
  t.true(targets.every((target) => target[1_500_000] === 0))
  t.is(a.stats().rails[0].bytesSent < 4_500_000 + 2000, hasDevice)
  t.is(a.takeMinAvailableBuffers(), 2)
})

for (const size of [128 << 10, 400_000, 2 * MiB]) {
  test(`a plain send of ${size} bytes lands in a waiting Region with no JavaScript running`, async (t) => {
    const [a, b, , owner] = await pair(t)
    const [message, target] = [pattern(size), owner.allocate(size).data.fill(0)]
    // This opens a page, which the message would fit.
    await Promise.all([a.send('first'), b.receive()])
    const landing = b.receiveInto(target)
    await Promise.all([b.send('ready'), a.receive()])
    t.true(a.trySend(message))
    const nap = new Int32Array(new SharedArrayBuffer(4))
    for (let naps = 0; naps < 2000 && !target.equals(message); naps++) Atomics.wait(nap, 0, 0, 10)
    t.true(target.equals(message), JSON.stringify([a.stats(), b.stats()]))
    t.deepEqual(await landing, { byteLength: size, tag: 0 })
  })
}

test('a message lands uncopied even if its call was made while the event loop was overdue', async (t) => {
  const tiny = { count: 2, size: 64 }
  const [a, b, , owner] = await pair(t, { sendBuffers: tiny, receiveBuffers: tiny })
  const [source, target] = [owner.allocate(200_000).data, owner.allocate(200_000).data]
  // The first call starts the clock, and the second finds the event loop overdue.
  const early = a.receive()
  for (const end = performance.now() + 50; performance.now() < end; );
  await Promise.all([b.receiveInto(target), a.sendZeroCopy(source), b.send(''), early])
  t.is(a.stats().rails[0].bytesSent < 200_000 + 2000, hasDevice)
})

test('receiveInto takes any message into any memory, and leaves one that does not fit', async (t) => {
  const [a, b, , owner] = await pair(t)
  const [source, small] = [regionWith(owner, pattern(400_000)), owner.allocate(200_000).data]
  const [refused, tagged] = [codeOf(b.receiveInto(small)), b.receive({ tag: 7 })]
  a.sendZeroCopy(source.data, { tag: 7 })
  t.is(await refused, 'EMSGSIZE')
  t.true((await tagged).data.equals(source.data))
  const plain = new Float64Array(50_000)
  a.send(source.data)
  a.send('tiny')
  t.is(await codeOf(b.receiveInto(small)), 'EMSGSIZE')
  t.deepEqual(await b.receiveInto(plain), { byteLength: 400_000, tag: 0 })
  t.true(source.data.equals(Buffer.from(plain.buffer)))
  t.is(small.toString('utf8', 0, (await b.receiveInto(small)).byteLength), 'tiny')
})

test('withdrawing receives at random moments loses and reorders nothing', async (t) => {
  const [a, b, , owner] = await pair(t)
  const [random, count] = [seeded(2), 60]
  const source = regionWith(owner, pattern(300_000 + count))
  const targets = [0, 1, 2].map(() => owner.allocate(300_000).data)
  const good = []
  for (let sent = 0; good.length < count; ) {
    const abort = new AbortController()
    const calls = targets.map((target) =>
      b.receiveInto(target, { signal: random(2) ? abort.signal : undefined }).catch(() => {}),
    )
    for (const limit = good.length + 3; sent < limit; sent++)
      a.sendZeroCopy(source.data.subarray(sent % count).subarray(0, 300_000), { tag: sent })
    for (let turns = random(12); turns > 0; turns--) await new Promise(setImmediate)
    abort.abort()
    for (const [index, got] of (await Promise.all(calls)).entries()) {
      if (got)
        good.push(
          got.tag === good.length && targets[index].equals(source.data.subarray(got.tag % count).subarray(0, 300_000)),
        )
    }
  }
  t.false(good.includes(false))
})

test('buffers are lent, counted and taken back', async (t) => {
  const [a, b] = await pair(t, { sendBuffers: { count: 2, size: 5000 }, receiveBuffers: { count: 2, size: 300 } })
  const [first, second] = [await a.acquireBuffer(), await a.acquireBuffer()]
  t.deepEqual(
    [first.data.length, a.availableBuffers, await codeOf(a.acquireBuffer({ timeoutMs: 0 }))],
    [5000, 0, 'ETIMEDOUT'],
  )
  const third = a.acquireBuffer()
  t.true(await isPending(third))
  second[Symbol.dispose]()
  second.release()
  const held = await third
  // With every buffer lent out, this send must not wait for those that are queued behind it.
  a.send('ahead')
  first.data.set(pattern(5000))
  await t.throwsAsync(first.send(5001), { instanceOf: RangeError })
  await first.send(5000, 4)
  t.is(first.data.length, 0)
  await t.throwsAsync(first.send(1), { instanceOf: TypeError, message: /already/ })
  t.is(`${(await b.receive()).data}`, 'ahead')
  t.deepEqual(await b.receive(), { data: pattern(5000), tag: 4 })
  held.release()
  t.deepEqual([a.availableBuffers, a.takeMinAvailableBuffers(), a.takeMinAvailableBuffers()], [2, 0, 2])
})

test('a tiny lent buffer is back without any word from the peer', async (t) => {
  const [a] = await pair(t)
  await (await a.acquireBuffer()).send(4)
  t.is(a.stats().messagesAcknowledged, 0)
})

test('a SharedArrayBuffer that a worker fills goes uncopied, and children still start', async (t) => {
  const [a, b, , owner] = await pair(t)
  const memory = new SharedArrayBuffer(300_001)
  const [source, target] = [owner.register(memory), owner.register(new SharedArrayBuffer(300_001))]
  const worker = new Worker('new Uint8Array(require("worker_threads").workerData).fill(9)', {
    eval: true,
    workerData: memory,
    execArgv: [],
  })
  await new Promise((resolve) => worker.on('exit', resolve))
  await Promise.all([b.receiveInto(target.data), a.sendZeroCopy(source.data)])
  t.true(target.data.equals(Buffer.alloc(300_001, 9)))
  t.is(await resultOf(t, ({ tell }) => tell('started')), 'started')
  t.throws(() => owner.register(new ArrayBuffer(8)), { instanceOf: TypeError, message: /SharedArrayBuffer/ })
  t.throws(() => owner.register(new SharedArrayBuffer(8, { maxByteLength: 16 })), {
    instanceOf: TypeError,
    message: /growable/,
  })
})

test('memory that is freed, moved, resized or dropped in flight harms no other message', async (t) => {
  const abuse = async ({ listen, connect, allocate, ConnectionManager, freePort, pattern, codeOf, sleep, tell }) => {
    const listener = await listen(freePort, { receiveWindowBytes: 500_000 })
    const [a, b] = [await connect(listener.address), await listener.accept()]
    const steal = (memory) => {
      const stream = new ReadableStream({ type: 'bytes', start: (control) => control.enqueue(new Uint8Array(memory)) })
      return stream
        .getReader()
        .read()
        .then(({ value }) => value)
    }
    const sends = []
    for (const make of [
      () => allocate(400_000),
      () => new ConnectionManager().register(new SharedArrayBuffer(400_000)),
    ]) {
      const region = make()
      region.data.set(pattern(400_000))
      sends.push(a.sendZeroCopy(region.data))
      region.free()
    }
    const [moved, shrunk] = [new ArrayBuffer(400_000), new ArrayBuffer(400_000, { maxByteLength: 400_000 })]
    sends.push(a.send(new Uint8Array(moved)), a.sendZeroCopy(new Uint8Array(shrunk)))
    structuredClone(moved, { transfer: [moved] })
    shrunk.resize(0)

    const [used, stolen] = [await a.acquireBuffer(), await a.acquireBuffer()]
    const stale = used.data.subarray(0, 100).fill(1)
    sends.push(used.send(100))
    const loot = await steal(stolen.data.buffer).catch(() => new Uint8Array(0))
    if (loot.length === 0) stolen.release()
    sends.push(stolen.send(1))
    for (let index = 0; index < 40; index++) a.send(pattern(50_000, index))

    const target = allocate(400_000)
    const landing = b.receiveInto(target.data)
    target.free()
    const good = [(await landing).byteLength === 400_000 && target.data.equals(pattern(400_000))]
    for (const expected of [
      pattern(400_000),
      Buffer.alloc(100, 1),
      ...Array.from({ length: 40 }, (_, index) => pattern(50_000, index)),
    ]) {
      globalThis.gc()
      stale[0] = 2
      loot.fill(3)
      good.push((await b.receive()).data.equals(expected))
      await sleep(0)
    }
    await tell([good.includes(false), await Promise.all(sends.map(codeOf))])
    await listener.close()
  }
  const bad = 'ERR_INVALID_ARG_VALUE'
  const env = { MALLOC_PERTURB_: '165', NODE_NO_WARNINGS: '1' }
  t.deepEqual(await resultOf(t, abuse, null, { flags: ['--expose-gc'], env }), [
    false,
    ['resolved', 'resolved', bad, bad, 'resolved', bad],
  ])
})

test('the registration cache counts, and evicts the least recently used', async (t) => {
  const [a, b, , owner] = await pair(t, {}, {}, { over: fabricProvider, registrationCacheBytes: 250_000 })
  b.on('message', () => {})
  const [first, second, third] = [0, 1, 2].map(() => owner.allocate(100_000))
  const use = async (...regions) => {
    const before = owner.stats().registrationCache
    for (const region of regions) await a.sendZeroCopy(region.data.subarray(0, 1000))
    const after = owner.stats().registrationCache
    return [after.searches - before.searches, after.hits - before.hits]
  }
  t.deepEqual(await use(first, second, first), [3, 1])
  const { deletes } = owner.stats().registrationCache
  t.deepEqual(await use(third), [1, 0])
  t.true(owner.stats().registrationCache.deletes > deletes)
  t.deepEqual(
    [await use(first, third), await use(second)],
    [
      [2, 2],
      [1, 0],
    ],
  )
  for (const region of [first, second, third]) region.free()
  t.is(owner.stats().registrationCache.bytes, 0)
})

test('steady traffic beyond the send pool registers nothing new', async (t) => {
  const [a, b, , owner] = await pair(t, {
    sendBuffers: { count: 1, size: 20_000 },
    receiveBuffers: { count: 1, size: 20_000 },
  })
  const misses = []
  for (let round = 0; round < 6; round++) {
    await Promise.all([a.send(pattern(500_000)), b.receive(), a.flush()])
    const { searches, hits } = owner.stats().registrationCache
    misses.push(searches - hits)
  }
  t.is(misses[5], misses[1])
})

test('capabilities hold, and what cannot work is refused at open', async (t) => {
  const [sender, receiver, , owner] = await pair(t, { receiveBuffers: false }, { sendBuffers: false })
  t.deepEqual(
    [sender.capabilities, receiver.capabilities],
    [
      { send: true, receive: false },
      { send: false, receive: true },
    ],
  )
  t.deepEqual(
    await Promise.all([sender.receive(), receiver.send('x'), receiver.acquireBuffer()].map(codeOf)),
    Array(3).fill('ERR_CAPABILITY'),
  )
  sender.send(pattern(MiB))
  await sender.end()
  t.deepEqual([(await readAll(receiver)).length, (await sender.closed).error], [1, undefined])

  const listener = await owner.listen(freePort, { sendBuffers: false })
  for (const [options, message] of [
    [{ sendBuffers: false }, /both only receive/],
    [{ sendBuffers: false, receiveBuffers: false }, /neither/],
    [{ sendBuffers: 'shared' }, /no such shared pool/],
  ]) {
    await t.throwsAsync(owner.connect(listener.address, options), { code: 'ERR_CAPABILITY', message })
  }
})

test('on shared pools, a paused connection cannot starve the rest', async (t) => {
  const owner = manager(t, {
    sharedSendBuffers: { count: 4, size: 8000 },
    sharedReceiveBuffers: { count: 4, size: 8000 },
  })
  const options = { sendBuffers: 'shared', receiveBuffers: 'shared', receiveWindowBytes: 50_000 }
  const listener = await owner.listen(freePort, options)
  const pairs = []
  for (let index = 0; index < 10; index++)
    pairs.push([await owner.connect(listener.address, options), await listener.accept()])
  const sizeOf = (count) => (count % 10 === 0 ? 20_000 : 700)
  const exchange = ([sender, receiver], index) => {
    for (let count = 0; count < 100; count++) sender.send(pattern(sizeOf(count), index + count))
    sender.end()
    return async () =>
      (await readAll(receiver)).filter((data, count) => data.equals(pattern(sizeOf(count), index + count))).length
  }
  const readers = pairs.map(exchange)
  t.deepEqual(await Promise.all(readers.slice(5).map((read) => read())), Array(5).fill(100))
  await sleep(20)
  t.true(pairs.slice(0, 5).every(([sender]) => sender.queuedBytes > 0))
  t.deepEqual(await Promise.all(readers.slice(0, 5).map((read) => read())), Array(5).fill(100))
  await until(() => pairs[0][0].availableBuffers === 1)
})
