import { once } from 'node:events'
import net from 'node:net'

/** A relay that keeps what the caller sent, and lets `alter` change it. */
export async function relay(t, to, alter = (chunk) => chunk) {
  const [sent, sockets] = [[], []]
  const server = net.createServer((near) => {
    const far = net.connect(to.port, to.host)
    near.on('data', (chunk) => far.write(alter(chunk, sent.push(Buffer.from(chunk)) - 1)))
    far.pipe(near)
    sockets.push(near)
    for (const [one, other] of [
      [near, far],
      [far, near],
    ])
      one.on('error', () => {}).on('close', () => other.destroy())
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  t.teardown(() => server.close())
  return {
    address: `tcp://127.0.0.1:${server.address().port}`,
    sent,
    cut: () => sockets.map((socket) => socket.resetAndDestroy()),
  }
}
