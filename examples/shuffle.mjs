// An all-to-all shuffle among 6 processes: each has random keys, and sends every one to the process that owns it.
import { fork } from 'node:child_process'
import { randomFillSync } from 'node:crypto'
import { once } from 'node:events'
import { Mesh } from 'weftnet'

const [WORKERS, KEYS] = [6, 200_000]
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0)

async function work(rank) {
  const mesh = await Mesh.listen('127.0.0.1:0')
  process.send(mesh.address)
  const [addresses] = await once(process, 'message')
  const keys = randomFillSync(new Uint32Array(KEYS))

  // Both ends of every pair dial at once, and get the same connection.
  const exchange = async (address, owner) => {
    const theirs = keys.filter((key) => key % WORKERS === owner)
    if (owner === rank) return theirs
    const connection = await mesh.peer(address)
    const [{ data }] = await Promise.all([connection.receive(), connection.send(theirs)])
    return new Uint32Array(data.buffer, data.byteOffset, data.length / 4)
  }
  const mine = await Promise.all(addresses.map(exchange))
  if (!mine.every((part) => part.every((key) => key % WORKERS === rank))) throw new Error('a key went astray')
  await mesh.close()
  process.send({ before: sum(keys), after: sum(mine.map(sum)) }, () => process.disconnect())
}

async function launch() {
  const workers = Array.from({ length: WORKERS }, (_, rank) => fork(process.argv[1], [rank]))
  const hearFromAll = () => Promise.all(workers.map(async (worker) => (await once(worker, 'message'))[0]))
  const addresses = await hearFromAll()
  for (const worker of workers) worker.send(addresses)
  const totals = await hearFromAll()
  if (sum(totals.map(({ before, after }) => before - after)) !== 0) throw new Error('keys were lost')
  console.log(`shuffled ${WORKERS * KEYS} keys among ${WORKERS} processes`)
}

await (process.argv[2] ? work(Number(process.argv[2])) : launch())
