// What thousands of default connections cost: the time to open them, their memory, and a busy one's round trip.
import { child } from '../__test__/helpers/child.mjs'
import { scoped } from '../__test__/helpers/scope.mjs'

/** Echoes everything, but answers an empty message with its resident memory. */
async function echo({ listen, tell }) {
  const listener = await listen('tcp://127.0.0.1:0')
  listener.on('connection', (connection) => {
    connection.closed.then(() => {})
    connection.on('message', (data) => {
      if (data.length === 0) gc()
      connection.send(data.length > 0 ? data : `${process.memoryUsage.rss()}`)
    })
  })
  await tell(listener.address)
}

async function call({ ConnectionManager, connect, sleep, tell }, { address, quietAddress, count }) {
  const [busy, alone] = [await connect(address), await new ConnectionManager().connect(quietAddress)]
  const median = (values) => values.sort((a, b) => a - b)[values.length >> 1]
  const roundTripUs = async (connection) => {
    const [message, samples] = [Buffer.alloc(64), []]
    for (let start = performance.now(), end = start + 200; start < end; start = performance.now()) {
      await connection.send(message)
      await connection.receive()
      samples.push((performance.now() - start) * 1000)
    }
    return median(samples)
  }
  const measureSlowdown = async () => {
    const ratios = []
    while (ratios.length < 9) ratios.push((await roundTripUs(busy)) / (await roundTripUs(alone)))
    return median(ratios)
  }
  // Idle memory is given back within three surveys, which are 2 s apart.
  const residentWhenIdle = async () => {
    let theirs
    for (let pass = 0; pass < 5; pass++) {
      await sleep(2000)
      gc()
      await busy.send('')
      theirs = Number((await busy.receive()).data)
    }
    return [process.memoryUsage.rss(), theirs]
  }
  await measureSlowdown()
  const before = await residentWhenIdle()

  const [others, quarters] = [[], []]
  for (let quarter = 1; quarter <= 4; quarter++) {
    const start = performance.now()
    while (others.length < (count * quarter) / 4) others.push(await connect(address))
    quarters.push(performance.now() - start)
  }
  const slowdown = await measureSlowdown()

  const heavy = [...Array(500).fill(100), ...Array(16).fill(65536), 1 << 20].map((size) => Buffer.alloc(size, 1))
  for (const connection of others) {
    for (const message of heavy) connection.send(message)
    for (const _ of heavy) await connection.receive()
  }
  const after = await residentWhenIdle()
  await tell({
    firstQuarterMs: quarters[0],
    lastQuarterMs: quarters[3],
    slowdown,
    diallerKiB: (after[0] - before[0]) / count / 1024,
    listenerKiB: (after[1] - before[1]) / count / 1024,
  })
}

export function manyConnections(count) {
  const spawning = { flags: ['--expose-gc'] }
  return scoped(async (scope) => {
    const serve = () => child(scope, echo, null, spawning).next()
    const [address, quietAddress] = [await serve(), await serve()]
    return child(scope, call, { address, quietAddress, count }, spawning).next()
  })
}
