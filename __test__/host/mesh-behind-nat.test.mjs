import test from 'ava'
import { child } from '../helpers/child.mjs'
import { needingNamespaces, twoHosts } from '../helpers/namespaces.mjs'

needingNamespaces(test)(
  'two members that listen on one port, and seem to be one host, both stay connected',
  async (t) => {
    const network = twoHosts(t, [0])
    // The relay stands for the NAT: whoever passes it comes from 127.0.0.1.
    const hub = async ({ Mesh, until, tell }) => {
      const [net, mesh] = [await import('node:net'), await Mesh.listen('tcp://127.0.0.1:0')]
      const relay = net.createServer((near) => near.pipe(net.connect(mesh.address)).pipe(near))
      let joined = 0
      mesh.on('connection', () => joined++)
      await new Promise((resolve) => relay.listen(9001, '198.18.0.1', resolve))
      await tell()
      await until(() => joined === 2)
      const flushed = await Promise.all(
        [...mesh.peers.values()].map((peer) => peer.send('both').then(() => peer.flush())),
      )
      await tell(flushed.length)
    }
    const member = async ({ Mesh }) => (await Mesh.listen('tcp://0.0.0.0:9000')).peer('tcp://198.18.0.1:9001')
    const running = child(t, hub, null, network.inside[0])
    await running.next()
    for (const host of network.inside) child(t, member, null, host)
    t.is(await running.next(), 2)
  },
)
