// A peer that writes where it should not, or passes memory that is not safe to map.
import { closeSync, openSync, writeSync } from 'node:fs'
import test from 'ava'
import { codeOf, MiB, manager, pattern } from '../helpers/fabric.mjs'
import { connectQuietly, echoing, isEchoed, ringMappings, withFailingCall } from '../helpers/shared-memory.mjs'

/** Offsets in the shared file, as `docs/protocol.md` gives them. These tests are the dialler. */
const [OWN_READ_CURSOR, PEER_WRITE_CURSOR, HEADER_BYTES, RING_BYTES] = [256, 512, 4096, 4 * MiB]
const PEER_RING = HEADER_BYTES + RING_BYTES
const PATIENT = { peerTimeoutMs: 0 }

/** Both processes map the same bytes, so a write through this one's mapping stands for the peer's. */
async function connectAndMap(t, owner, address) {
  const before = ringMappings()
  const connection = await connectQuietly(owner, address, { ...PATIENT, receiveBuffers: { count: 4, size: 65536 } })
  const [start, memory] = [ringMappings().find((other) => !before.includes(other)), openSync('/proc/self/mem', 'r+')]
  t.teardown(() => closeSync(memory))
  const scribble = (offset, bytes) => writeSync(memory, bytes, 0, bytes.length, start + offset)
  return { connection, scribble }
}

const word = (value) => Buffer.from(BigUint64Array.of(BigInt(value)).buffer)

async function sendUntilItFails(connection) {
  while ((await codeOf(connection.send(pattern(100_000)))) === 'resolved');
  return (await connection.closed).error
}

const FAULTS = {
  'a write cursor beyond the ring': [(put) => put(PEER_WRITE_CURSOR, word(2 ** 40)), /write cursor/],
  'a write cursor that goes back': [(put) => put(PEER_WRITE_CURSOR, word(0)), /write cursor/],
  'a read cursor beyond what was written': [(put) => put(OWN_READ_CURSOR, word(2 ** 40)), /read cursor/],
  'a length beyond the ring': [
    (put) => put(PEER_RING, Buffer.alloc(RING_BYTES, 0x7f)) && put(PEER_WRITE_CURSOR, word(RING_BYTES / 2)),
    /longer than what was written/,
  ],
  'a page that is larger than was agreed': [
    (put) => put(PEER_RING, Buffer.alloc(RING_BYTES, word(100_000))) && put(PEER_WRITE_CURSOR, word(RING_BYTES / 2)),
    /a page is too large/,
  ],
  'a page of nonsense': [
    (put) => put(PEER_RING, Buffer.alloc(RING_BYTES, word(56))) && put(PEER_WRITE_CURSOR, word(RING_BYTES / 2)),
    /no valid header/,
  ],
}

for (const [name, [corrupt, message]] of Object.entries(FAULTS)) {
  test(`${name} is ERR_PROTOCOL on that connection alone`, async (t) => {
    const [owner, peer] = [manager(t), await echoing(t, { options: PATIENT })]
    const bystander = await connectQuietly(owner, peer.address, PATIENT)
    const { connection, scribble } = await connectAndMap(t, owner, peer.address)
    t.true(await isEchoed(connection))
    // Running, it would write its cursors anew.
    await peer.stop()
    corrupt(scribble)
    const error = await sendUntilItFails(connection)
    t.is(error.code, 'ERR_PROTOCOL')
    t.regex(error.message, message)
    peer.kill('SIGCONT')
    t.true(await isEchoed(bystander))
  })
}

for (const [call, message] of Object.entries({ add_seals: /not a sealed memfd/, ftruncate: /too small/ })) {
  test(`memory from a listener that leaves out ${call} is ERR_PROTOCOL, and is never mapped`, async (t) => {
    const [owner, cheat] = [manager(t), await echoing(t, {}, withFailingCall(t, call, 0))]
    const bystander = await connectQuietly(owner, (await echoing(t)).address)
    await t.throwsAsync(owner.connect(cheat.address), { code: 'ERR_PROTOCOL', message })
    t.deepEqual([ringMappings().length, await isEchoed(bystander)], [1, true])
  })
}
