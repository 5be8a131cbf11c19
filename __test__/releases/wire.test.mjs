// Release 1 and this code talk to each other: a secret, rails, placing, remote memory and the mesh.
import { execFile } from 'node:child_process'
import { once } from 'node:events'
import { promisify } from 'node:util'
import test from 'ava'
import { root } from '../helpers/child.mjs'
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
