import { readFileSync } from 'node:fs'
import test from 'ava'
import { MiB, manager, pattern, until } from '../helpers/fabric.mjs'
import { connectQuietly, echoing, isEchoed } from '../helpers/shared-memory.mjs'

const COUNT = 1000

/** What two processes hold. A page that both map counts half for each. */
function mebibytesHeld(field, pids) {
  const line = new RegExp(`^${field}: +(\\d+) kB`, 'm')
  const ofOne = (pid) => Number(line.exec(readFileSync(`/proc/${pid}/smaps_rollup`, 'utf8'))[1]) / 1024
  return pids.reduce((sum, pid) => sum + ofOne(pid), 0)
}

test(`${COUNT} idle connections add under 128 MiB to both ends together, and give their rings back`, async (t) => {
  const [owner, peer] = [manager(t), await echoing(t)]
  await isEchoed(await connectQuietly(owner, peer.address))
  const [pids, connections] = [[process.pid, peer.pid], []]
  const before = mebibytesHeld('Pss', pids)
  while (connections.length < COUNT) connections.push(await connectQuietly(owner, peer.address))
  for (const connection of connections) t.true(connection.transport === 'shm' && (await isEchoed(connection)))
  const added = mebibytesHeld('Pss', pids) - before
  t.log(`${added.toFixed(0)} MiB`)
  t.true(added < 128)

  // Kept, the pages that these touch would be 200 MiB.
  for (const connection of connections.slice(0, 100)) t.true(await isEchoed(connection, pattern(MiB)))
  await until(() => mebibytesHeld('Pss_Shmem', pids) < 16)
})
