// Node and Rust talk to each other: a secret, rails, placing, remote memory and the mesh.
import { execFile } from 'node:child_process'
import { once } from 'node:events'
import { promisify } from 'node:util'
import test from 'ava'
import { root } from '../helpers/child.mjs'

const node = { name: 'Node', command: [process.execPath, `${root}__test__/helpers/conversation.mjs`] }
/** `scripts/test-tcp` builds it. */
const rust = { name: 'Rust', command: [`${root}target/debug/weftnet-interop`] }
const start = ({ command: [program, ...words] }, ...more) =>
  promisify(execFile)(program, [...words, ...more], { timeout: 60_000 })

for (const [kind, rails] of Object.entries({ connection: 2, mesh: 1 })) {
  for (const [dialler, listener] of [
    [node, rust],
    [rust, node],
  ]) {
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
