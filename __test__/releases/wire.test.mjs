// Release 1 and this code talk to each other: a secret, rails, placing, remote memory and the mesh.
import { execFile } from 'node:child_process'
import { once } from 'node:events'
import { promisify } from 'node:util'
import test from 'ava'
import { RpcClient } from 'weftnet'
import { child, root } from '../helpers/child.mjs'
import { manager } from '../helpers/fabric.mjs'
import { release1 } from '../helpers/release-1.mjs'

const endsOf = (name, folder) => [
  { name: `${name} in Node`, command: [process.execPath, `${root}__test__/releases/peer.mjs`, folder] },
  { name: `${name} in Rust`, command: [`${folder}target/debug/weftnet-interop`] },
]
const start = ({ command: [program, ...words] }, ...more) =>
  promisify(execFile)(program, [...words, ...more], { timeout: 60_000 })
const pairs = endsOf('release 1', release1).flatMap((old) =>
  endsOf('this code', root).flatMap((current) => [
    [old, current],
    [current, old],
  ]),
)

for (const [kind, rails] of Object.entries({ connection: 2, mesh: 1 })) {
  for (const [dialler, listener] of pairs) {
    test(`${dialler.name} dials ${listener.name}: ${kind}`, async (t) => {
      const listening = start(listener, kind)
      t.teardown(() => listening.child.kill())
      const [line] = await Promise.race([once(listening.child.stdout, 'data'), listening])
      const closed = `closed; rails used: ${rails}\n`
      t.deepEqual(await Promise.all([start(dialler, kind, ...line.trim().split(' ')), listening]), [
        { stdout: closed, stderr: '' },
        { stdout: line + closed, stderr: '' },
      ])
    })
  }
}

test('release 1 stays on tcp as either end, and a dial that demands shared memory says why not', async (t) => {
  const listenAndDial = async ({ tell }, { folder, to }) => {
    const { createRequire } = await import('node:module')
    const { connect, listen } = createRequire(`${folder}/package.json`)('weftnet')
    const listener = await listen('127.0.0.1:0')
    await connect(to)
    await tell(`${listener.address}`)
  }
  const owner = manager(t)
  const listener = await owner.listen('127.0.0.1:0')
  const address = await child(t, listenAndDial, { folder: release1, to: listener.address }).next()
  const ends = [await listener.accept(), await owner.connect(address)]
  for (const end of ends) end.closed.then(() => {})
  t.deepEqual([ends[0].transport, ends[1].transport], ['tcp', 'tcp'])
  await t.throwsAsync(owner.connect(`shm://${address}`), { code: 'ERR_NO_PROVIDER', message: /release of weftnet/ })
  await t.throwsAsync(RpcClient.connect(address), { code: 'ERR_PROTOCOL', message: /RpcClient.*plain listener/ })
})
