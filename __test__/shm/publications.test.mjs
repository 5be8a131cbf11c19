// A large publication lies once in its publisher's files, and every subscriber on the host copies it from there.
import { readdirSync, readFileSync, readlinkSync } from 'node:fs'
import test from 'ava'
import { child } from '../helpers/child.mjs'
import { MiB, pattern, until } from '../helpers/fabric.mjs'
import { follow, managerOf, publish } from '../helpers/patterns.mjs'

const ADDRESS = 'shm://127.0.0.1:0'
const frameOf = (number) => pattern(6 * MiB, number)

/** The rights of each mapping that a process has of a staging file. */
function stagingMappings(pid) {
  const lines = readFileSync(`/proc/${pid}/maps`, 'utf8').split('\n')
  const fields = lines
    .filter((line) => line.includes('memfd:weftnet'))
    .map((line) => line.split(/[- ]/, 2).concat(line.split(' ')[1]))
  return fields
    .filter(([start, end]) => Number.parseInt(end, 16) - Number.parseInt(start, 16) === 32 * MiB)
    .map((it) => it[2])
}

function openMemfds() {
  const targetOf = (descriptor) => {
    try {
      return readlinkSync(`/proc/self/fd/${descriptor}`)
    } catch {
      return ''
    }
  }
  return readdirSync('/proc/self/fd').filter((descriptor) => targetOf(descriptor).includes('memfd:weftnet')).length
}

/** It tells whether each frame is right, and then scribbles on the frame. */
async function scribble({ Subscriber, pattern, MiB, tell }, address) {
  const subscription = await (await Subscriber.connect(address)).subscribe('frames')
  await tell()
  let number = 0
  for await (const { data } of subscription) {
    const isRight = data.equals(pattern(6 * MiB, number++))
    data.fill(0)
    await tell(isRight)
  }
}

async function subscribers(t, publisher, count) {
  const all = Array.from({ length: count }, () =>
    child(t, scribble, `shm://${publisher.address.host}:${publisher.address.port}`),
  )
  await Promise.all(all.map((one) => one.next()))
  return all
}

test.serial('subscribers share one copy, which none of them can write', async (t) => {
  const publisher = await publish(t, {}, ADDRESS)
  const all = await subscribers(t, publisher, 6)
  for (let number = 0; number < 4; number++) {
    await publisher.publish('frames', frameOf(number))
    for (const one of all) t.true(await one.next())
  }
  // A copy for each would need 36 MiB, and so a second file.
  t.deepEqual(stagingMappings(process.pid), ['rw-s'])
  for (const { pid } of all) t.deepEqual(stagingMappings(pid), ['r--s'])
})

for (const signal of ['SIGKILL', 'SIGSTOP']) {
  test.serial(
    `a subscriber that gets ${signal} with frames unread costs the others nothing, and leaks nothing`,
    async (t) => {
      await until(() => openMemfds() === 0)
      const publisher = await publish(t, { peerTimeoutMs: 3000 }, ADDRESS)
      const [healthy, victim] = await subscribers(t, publisher, 2)
      for (let number = 0; number < 10; number++) {
        if (number === 2) await victim.stop()
        if (number === 3) victim.kill(signal)
        await publisher.publish('frames', frameOf(number))
        t.true(await healthy.next())
      }
      t.is(publisher.subscriberCount('frames'), 1)
      await until(() => openMemfds() === 0 && stagingMappings(process.pid).length === 0)
      await until(() => stagingMappings(healthy.pid).length === 0)
    },
  )
}

test.serial('a zero-copy publish to this host is over before any subscriber has read it', async (t) => {
  const publisher = await publish(t, {}, ADDRESS)
  const subscription = await (await follow(t, publisher)).subscribe('frames')
  const { data } = managerOf(t).allocate(6 * MiB)
  data.set(frameOf(1))
  await publisher.publishZeroCopy('frames', data)
  data.fill(0)
  t.true((await subscription.receive()).data.equals(frameOf(1)))
})
