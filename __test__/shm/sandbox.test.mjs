// An end that may not make or adopt shared memory stays on tcp. If shared memory was named, the error has that end's cause.
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { constants } from 'node:os'
import test from 'ava'
import { child, resultOf, root } from '../helpers/child.mjs'
import { manager } from '../helpers/fabric.mjs'
import { connectQuietly, echoing, isEchoed, withFailingCall } from '../helpers/shared-memory.mjs'

const { EACCES } = constants.errno

for (const call of ['unix_socket', 'receive_descriptor', 'get_seals', 'fstatfs', 'map_shared']) {
  test(`a dialler whose sandbox forbids ${call} stays on tcp, or names that cause`, async (t) => {
    const dial = async ({ connect, tell }, address) => {
      const connection = await connect(address)
      await Promise.all([connection.send('x'), connection.receive()])
      const { code, message } = await connect({ ...address, provider: 'shm' }).catch((error) => error)
      await Promise.all([tell({ transport: connection.transport, code, message }), connection.close()])
    }
    const result = await resultOf(t, dial, (await echoing(t)).address, withFailingCall(t, call, EACCES))
    t.like(result, { transport: 'tcp', code: 'ERR_NO_PROVIDER' })
    t.regex(result.message, /shared memory cannot be used: cannot .*Permission denied/)
  })
}

for (const call of ['unix_socket', 'memfd_create', 'ftruncate', 'add_seals', 'map_shared']) {
  test(`a listener whose sandbox forbids ${call} stays on tcp, or both ends name that cause`, async (t) => {
    const serve = async ({ listen, tell }) => {
      const listener = await listen('127.0.0.1:0')
      listener.on('connection', (connection) => connection.on('message', (data) => connection.send(data)))
      listener.on('rejected', (error) => tell(error.message))
      await tell(listener.address)
    }
    const [owner, running] = [manager(t), child(t, serve, null, withFailingCall(t, call, EACCES))]
    const address = await running.next()
    const connection = await connectQuietly(owner, address)
    t.deepEqual([connection.transport, await isEchoed(connection)], ['tcp', true])
    await t.throwsAsync(owner.connect({ ...address, provider: 'shm' }), {
      code: 'ERR_NO_PROVIDER',
      message: /the listener cannot make its end: Permission denied/,
    })
    t.regex(await running.next(), /shared memory cannot be used: cannot .*Permission denied/)
  })
}

// Node ignores SIGXFSZ, and a Rust program does not. `cargo test` builds the example.
test('a Rust listener whose files may not be as large as the rings survives, on tcp', async (t) => {
  const program = `${root}target/debug/examples/ping_pong`
  const rust = spawn('prlimit', [`--fsize=${8 << 20}`, program, 'listen', '127.0.0.1:0'])
  t.teardown(() => rust.kill())
  const [owner, [port]] = [manager(t), /\d+$/m.exec((await once(rust.stdout, 'data'))[0])]
  await t.throwsAsync(owner.connect(`shm://127.0.0.1:${port}`), { code: 'ERR_NO_PROVIDER', message: /ulimit -f/ })
  const connection = await owner.connect(`127.0.0.1:${port}`)
  t.deepEqual([connection.transport, await isEchoed(connection)], ['tcp', true])
  t.deepEqual((await Promise.all([once(rust, 'exit'), connection.close()]))[0], [0, null])
})
