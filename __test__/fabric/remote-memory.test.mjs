import test from 'ava'
import { describeToken } from 'weftnet'
import { peer } from '../helpers/child.mjs'
import { codeOf, MiB, manager, pair, pattern } from '../helpers/fabric.mjs'
import { exposeAndBlock } from '../helpers/owners.mjs'

const SIZE = 2_500_000

for (const rails of [1, 2]) {
  test(`reads and writes move the right bytes, staged or not, on ${rails} rails`, async (t) => {
    const [a, b, , owner] = await pair(t, {}, {}, { rails })
    const exposed = owner.allocate(SIZE + 20).data
    const { token } = a.expose(exposed.subarray(10, 10 + SIZE), 'readwrite')
    t.deepEqual(describeToken(token), { byteLength: SIZE, access: 'readwrite' })
    for (const [seed, memory] of [Buffer.alloc(SIZE - 7), owner.allocate(SIZE - 7).data].entries()) {
      const progress = []
      memory.set(pattern(SIZE - 7, seed))
      await b.write(token, memory, { remoteOffset: 7 })
      t.true(exposed.equals(Buffer.concat([Buffer.alloc(17), memory, Buffer.alloc(10)])))
      await b.read(token, memory.fill(0), { remoteOffset: 7, onProgress: (...both) => progress.push(both) })
      t.true(memory.equals(pattern(SIZE - 7, seed)))
      t.deepEqual(progress.at(-1), [SIZE - 7, SIZE - 7])
      t.true(progress.every(([done], index) => index === 0 || done > progress[index - 1][0]))
    }
    t.true(b.stats().rails.every((rail) => rail.bytesReceived > 200_000))
  })
}

test('a bad range, access or token fails the call alone, and changes no memory', async (t) => {
  const [a, b, listener, owner] = await pair(t)
  const other = await owner.connect(listener.address)
  const [region, freed] = [owner.allocate(100), owner.allocate(100)]
  const view = region.data.fill(7).subarray(10, 20)
  const [readable, writable, revoked] = ['read', 'write', 'readwrite'].map((access) => a.expose(view, access))
  const ofFreed = a.expose(freed.data, 'write')
  freed.free()
  await revoked.revoke()
  const forged = Buffer.from(readable.token)
  forged[4] = 3
  forged[8] = 100
  const local = Buffer.alloc(11, 1)
  const calls = [
    b.read(readable.token, local),
    b.read(readable.token, local.subarray(1), { remoteOffset: 1 }),
    b.write(writable.token, local.subarray(10), { remoteOffset: 2 ** 53 - 1 }),
    b.write(readable.token, local.subarray(1)),
    b.read(writable.token, local.subarray(1)),
    b.write(forged, local),
    b.write(revoked.token, local.subarray(1)),
    b.write(ofFreed.token, local),
    b.write(other.expose(view, 'write').token, local.subarray(1)),
    b.read(Buffer.from('junk'), local),
  ]
  t.deepEqual(await Promise.all(calls.map(codeOf)), Array(10).fill('ERR_REMOTE_ACCESS'))
  t.true(region.data.equals(Buffer.alloc(100, 7)) && local.equals(Buffer.alloc(11, 1)) && !freed.data.includes(1))
  await b.read(readable.token, local.subarray(1))
  t.is(local[10], 7)
  t.throws(() => a.expose(Buffer.alloc(8), 'read'), { instanceOf: TypeError, message: /Region/ })
})

test('it works while the target’s JavaScript is blocked, many at a time', async (t) => {
  const [, connection] = await peer(t, manager(t), exposeAndBlock)
  const [{ data: token }, copy] = [await connection.receive(), Buffer.alloc(3 * MiB)]
  const piece = (index) =>
    connection.read(token, copy.subarray(index << 14, (index + 1) << 14), { remoteOffset: index << 14 })
  await Promise.all(Array.from({ length: 192 }, (_, index) => piece(index)))
  t.true(copy.equals(pattern(3 * MiB)))
})

test('a cancelled transfer stops, and the connection lives on', async (t) => {
  const [a, b, , owner] = await pair(t)
  const { token } = a.expose(owner.allocate(5 * MiB).data.fill(1), 'read')
  const [abort, reason, target] = [new AbortController(), new Error('enough'), Buffer.alloc(5 * MiB)]
  const reading = b.read(token, target, { signal: abort.signal })
  abort.abort(reason)
  await t.throwsAsync(reading, { is: reason })
  t.is(target.at(-1), 0)
  await b.read(token, target)
  t.is(target.at(-1), 1)
})

test('revoke waits out a transfer under way', async (t) => {
  const [a, b, , owner] = await pair(t)
  const { data } = owner.allocate(3 * MiB)
  const exposure = a.expose(data, 'write')
  await b.write(exposure.token, Buffer.of(1))
  const writing = b.write(exposure.token, pattern(3 * MiB))
  await exposure.revoke()
  t.true(data.equals(pattern(3 * MiB)))
  await writing
})
