// One end of `bench/sizes.mjs`, in Node. That file describes the arguments and the output.
import { once } from 'node:events'
import { connect, listen, Publisher, RpcClient, RpcServer, Subscriber } from 'weftnet'

/** The warm-up and the measurement each last for so long, and for so many messages, at least. */
const [PHASE_MS, PHASE_MESSAGES] = [600, 8]

const [style, role, sizeText, countText, address] = process.argv.slice(2)
const size = Number(sizeText)
const forEachOfCount = (start) => Promise.all(Array.from({ length: Number(countText) }, start))
const options = { maxMessageSize: Math.max(size, 64 << 20) }
const newMessage = () => Buffer.alloc(size, 1)

let [began, counted, isWarm] = [undefined, -1, false]
function count(message) {
  if (message.length !== size || message[size - 1] !== 1) throw new Error('a message is wrong')
  began ??= performance.now()
  const takenMs = performance.now() - began
  if (++counted < PHASE_MESSAGES || takenMs < PHASE_MS) return
  if (isWarm) {
    console.log((counted * size * 1000) / takenMs)
    process.exit()
  }
  ;[began, counted, isWarm] = [performance.now(), 0, true]
}

/** A sender's loop ends when the receiver has measured and gone. */
async function repeat(step) {
  try {
    for (;;) await step()
  } catch (error) {
    if (!['ECONNRESET', 'ERR_CLOSED'].includes(error.code)) throw error
    process.exit()
  }
}

const ENDS = {
  async 'plain listen'() {
    const listener = await listen(address, options)
    console.log(`${listener.address}`)
    ;(await listener.accept()).on('message', count)
  },
  async 'plain dial'() {
    const [connection, message] = [await connect(address, options), newMessage()]
    await repeat(() => connection.send(message))
  },
  async 'calls listen'() {
    console.log(`${(await RpcServer.listen(address, { take: count }, options)).address}`)
  },
  async 'calls dial'() {
    const [client, message] = [await RpcClient.connect(address, options), newMessage()]
    await forEachOfCount(() => repeat(() => client.call('take', message)))
  },
  async 'topics listen'() {
    const [publisher, message] = [await Publisher.listen(address), newMessage()]
    console.log(`${publisher.address}`)
    while (publisher.subscriberCount('sizes') < Number(countText)) await once(publisher, 'subscribe')
    publisher.on('unsubscribe', () => process.exit())
    await repeat(() => publisher.publish('sizes', message))
  },
  async 'topics dial'() {
    await forEachOfCount(async () => {
      const subscriber = await Subscriber.connect(address, options)
      ;(await subscriber.subscribe(['sizes'])).on('message', count)
    })
  },
}
await ENDS[`${style} ${role}`]()
