// What is registered with the device, as the device itself is told.
import { mkdtempSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import test from 'ava'
import { resultOf } from '../helpers/child.mjs'
import { withDevice } from '../helpers/device.mjs'
import { MiB } from '../helpers/fabric.mjs'

/** Runs `body` in a child, on both ends of a connection, and returns its result. */
function recorded(t, body, options = {}, env = {}) {
  const folder = mkdtempSync(`${tmpdir()}/weftnet-`)
  t.teardown(() => rmSync(folder, { recursive: true }))
  const main = `async (tools, options) => {
    const { takeRegistrations } = await import('./__test__/helpers/device.mjs')
    const listener = await tools.listen(tools.freePort, options)
    const [a, b] = [await tools.connect(listener.address, options), await listener.accept()]
    const result = await (${body})(a, b, { ...tools, takeRegistrations })
    await listener.close()
    await tools.tell(result)
  }`
  return resultOf(t, main, options, withDevice({ DEVICE_REGISTRATIONS: `${folder}/registrations`, ...env }))
}

test("libfabric's cache stays off whatever the environment says: nothing else is writable, and revoke deregisters", async (t) => {
  const expose = async (a, b, { allocate, takeRegistrations, until }) => {
    const exposure = a.expose(allocate(12_288).data, 'read')
    await b.read(exposure.token, Buffer.alloc(1))
    const { made } = takeRegistrations()
    await exposure.revoke()
    await until(() => takeRegistrations().ended.some(({ length }) => length === 12_288))
    return made
  }
  const env = { FI_MR_CACHE_MONITOR: 'memhooks', FI_MR_CACHE_MAX_COUNT: '1024', FI_MR_CACHE_MAX_SIZE: '1000000000' }
  const made = await recorded(t, expose, {}, env)
  t.true(made.length >= 5, 'both ends have pools')
  t.deepEqual(
    made.filter(({ isWritable }) => isWritable),
    [],
  )
})

/** Three messages into one Region: whether each was whole, and the sizes that were opened to the peer for it. */
async function placeThree(a, b, { allocate, pattern, takeRegistrations, until, MiB }) {
  const [source, target] = [allocate(5 * MiB).data, allocate(6 * MiB)]
  const [rounds, open] = [[], new Set()]
  const takeOpened = () => {
    const { made, ended } = takeRegistrations()
    const opened = made.filter(({ isWritable }) => isWritable)
    for (const { start } of opened) open.add(start)
    for (const { start } of ended) open.delete(start)
    return opened.map(({ length }) => length)
  }
  for (let round = 0; round < 3; round++) {
    source.set(pattern(source.length, round))
    const [{ byteLength }] = await Promise.all([b.receiveInto(target.data), a.sendZeroCopy(source)])
    rounds.push([target.data.subarray(0, byteLength).equals(source), ...takeOpened()])
  }
  target.free()
  await until(() => takeOpened().length === 0 && open.size === 0)
  return rounds
}

test("by default the peer's key covers one message", async (t) => {
  t.deepEqual(await recorded(t, placeThree), Array(3).fill([true, 5 * MiB]))
})

test('with keepRegionsOpen, steady traffic into one Region registers nothing, until it is freed', async (t) => {
  t.deepEqual(await recorded(t, placeThree, { keepRegionsOpen: true }), [[true, 6 * MiB], [true], [true]])
})

test('a large request, reply and publication are each placed, with a key that covers that message alone', async (t) => {
  const place = async (_a, _b, tools) => {
    const { Publisher, RpcClient, RpcServer, Subscriber, freePort, pattern, takeRegistrations, MiB } = tools
    const [server, publisher] = [
      await RpcServer.listen(freePort, { echo: (it) => it }),
      await Publisher.listen(freePort),
    ]
    const [client, subscriber] = [await RpcClient.connect(server.address), await Subscriber.connect(publisher.address)]
    const [subscription, message] = [await subscriber.subscribe('a'), pattern(2 * MiB)]
    const reply = await client.call('echo', message)
    const [{ data }] = await Promise.all([subscription.receive(), publisher.publish('a', message)])
    const opened = takeRegistrations().made.filter(({ isWritable }) => isWritable)
    for (const end of [client, server, subscriber, publisher]) await end.close()
    return [reply.equals(message), data.equals(message), ...opened.map(({ length }) => length - message.length < 4096)]
  }
  t.deepEqual(await recorded(t, place), Array(5).fill(true))
})

test('a view at an odd offset is registered in pieces that do not overlap', async (t) => {
  const send = async (a, b, { allocate, takeRegistrations, MiB }) => {
    takeRegistrations()
    await Promise.all([b.receive(), a.sendZeroCopy(allocate(8 * MiB).data.subarray(64, 64 + 3 * MiB))])
    return takeRegistrations().made.sort((one, other) => one.start - other.start)
  }
  const pieces = await recorded(t, send)
  const end = ({ start, length }) => start + length
  t.true(pieces.slice(1).every((piece, index) => piece.start === end(pieces[index])))
  t.is(end(pieces.at(-1)) - pieces[0].start, 4 * MiB)
})
