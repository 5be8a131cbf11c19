// A link that moves bytes is alive. Each test has a loopback of its own, shaped to 1 Mbit/s for all that crosses it.
import test from 'ava'
import { resultOf } from '../helpers/child.mjs'
import { isolated, needingNamespaces } from '../helpers/namespaces.mjs'

const SLOW = 'ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate 1mbit burst 16k latency 100ms'

/** Runs `body` with a way to open connections, and returns its result. */
function onSlowLink(t, body) {
  const main = `async (tools) => {
    const open = async (options) => {
      const listener = await tools.listen(tools.freePort, options)
      const both = [await tools.connect(listener.address, options), await listener.accept()]
      await listener.close({ keepConnections: true })
      return both
    }
    await tools.tell(await (${body})(open, tools))
    process.exit()
  }`
  return resultOf(t, main, null, isolated(SLOW))
}

needingNamespaces(test)(
  'nothing that is making progress at 1 Mbit/s is ended, unless its caller set a total',
  async (t) => {
    const transfers = async (open, { allocate, pattern, codeOf }) => {
      const [[a, b], { data }] = [await open({ peerTimeoutMs: 1500 }), allocate(400_000)]
      const [{ token }, copy] = [b.expose(data, 'readwrite'), Buffer.alloc(data.length)]
      await a.write(token, pattern(data.length))
      await a.read(token, copy)
      const cancelled = await codeOf(a.write(token, pattern(data.length), { timeoutMs: 300 }))
      await a.send('alive')
      return [copy.equals(pattern(data.length)), cancelled, `${(await b.receive()).data}`]
    }
    const longClose = async (open, { pattern }) => {
      const [a, b] = await open()
      a.send(pattern(1_500_000))
      await a.close()
      return (await b.receive()).data.equals(pattern(1_500_000))
    }
    const totalClose = async (open, { pattern, codeOf }) => {
      const [a, b] = await open()
      b.closed.then(() => {})
      a.send(pattern(1_500_000))
      return codeOf(a.close({ timeoutMs: 1000 }))
    }
    const congestion = async (open, { pattern }) => {
      const pairs = []
      while (pairs.length < 12) pairs.push(await open())
      const carry = async ([a, b], seed) => {
        a.send(pattern(130_000, seed))
        await a.close()
        return (await b.receive()).data.equals(pattern(130_000, seed))
      }
      return (await Promise.all(pairs.map(carry))).filter(Boolean).length
    }
    // They wait on their links, not on a core, so they can run side by side.
    const results = await Promise.all([transfers, longClose, totalClose, congestion].map((body) => onSlowLink(t, body)))
    t.deepEqual(results, [[true, 'ETIMEDOUT', 'alive'], true, 'ETIMEDOUT', 12])
  },
)
