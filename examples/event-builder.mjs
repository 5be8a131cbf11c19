// A detector's event builder: 40 readout links each send one fragment of every event to one slow receiver. All share
// the same pools, and flow control keeps the fast links from running ahead.
import { fork } from 'node:child_process'
import { setTimeout as sleep } from 'node:timers/promises'
import { ConnectionManager } from 'weftnet'

const [LINKS, EVENTS, FRAGMENT_BYTES] = [40, 500, 1024]
const pool = { count: 64, size: 32 << 10 }
const manager = new ConnectionManager({ sharedSendBuffers: pool, sharedReceiveBuffers: pool })

async function readOut(address, link) {
  const connection = await manager.connect(address, {
    sendBuffers: 'shared',
    receiveBuffers: false,
    metadata: `${link}`,
  })
  for (let event = 0; event < EVENTS; event++) await connection.send(Buffer.alloc(FRAGMENT_BYTES, event + link), event)
  await connection.end()
}

async function build() {
  const listener = await manager.listen('127.0.0.1:0', {
    sendBuffers: false,
    receiveBuffers: 'shared',
    receiveWindowBytes: 64 << 10,
  })
  fork(process.argv[1], [`127.0.0.1:${listener.address.port}`])
  const links = []
  for (let count = 0; count < LINKS; count++) {
    const connection = await listener.accept()
    links[Number(connection.peerMetadata)] = connection
  }
  for (let event = 0; event < EVENTS; event++) {
    const fragments = await Promise.all(links.map((link) => link.receive()))
    if (!fragments.every(({ data, tag }, link) => tag === event && data[0] === (event + link) % 256))
      throw new Error(`event ${event} is broken`)
    await sleep(1)
  }
  console.log(`built ${EVENTS} events from ${LINKS} links`)
}

const [address] = process.argv.slice(2)
await (address ? Promise.all(Array.from({ length: LINKS }, (_, link) => readOut(address, link))) : build())
await manager.close()
