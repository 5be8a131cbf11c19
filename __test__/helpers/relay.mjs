import { once } from 'node:events'
import net from 'node:net'

/** A relay that keeps what the caller sent and what it was answered, and lets `alter` change the former. */
export async function relay(t, to, alter = (chunk) => chunk) {
  const [sent, answered, sockets] = [[], [], []]
  let isDown = false
  const server = net.createServer({ noDelay: true }, (near) => {
    if (isDown) return near.resetAndDestroy()
    const far = net.connect({ port: to.port, host: to.host, noDelay: true })
    near.on('data', (chunk) => far.write(alter(chunk, sent.push(Buffer.from(chunk)) - 1)))
    far.on('data', (chunk) => answered.push(chunk)).pipe(near)
    sockets.push(near)
    for (const [one, other] of [
      [near, far],
      [far, near],
    ])
      one.on('error', () => {}).on('close', () => other.destroy())
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  t.teardown(() => server.close())
  const cut = () => sockets.splice(0).map((socket) => socket.destroyed || socket.resetAndDestroy())
  return {
    address: `tcp://127.0.0.1:${server.address().port}`,
    sent,
    answered,
    /** Resets the connections that it has. */
    cut,
    /** The same, and every later one too, until `up`. */
    down() {
      isDown = true
      cut()
    },
    up() {
      isDown = false
    },
  }
}

/** The tcp provider puts a header before each message, with the size of both at this offset. */
const SIZE_AT = 8
export const TCP_HEADER = 16

/** For a link that is idle. `alter` gets the next `count` messages together, each with its header. */
export function alterMessages(count, alter) {
  let [held, messages] = [Buffer.alloc(0), []]
  return (chunk) => {
    if (messages.length === count) return chunk
    held = Buffer.concat([held, chunk])
    while (messages.length < count && held.length >= TCP_HEADER && held.length >= held.readUInt32LE(SIZE_AT)) {
      messages.push(held.subarray(0, held.readUInt32LE(SIZE_AT)))
      held = held.subarray(messages.at(-1).length)
    }
    return Buffer.concat(messages.length === count ? [...alter(messages), held] : [])
  }
}
