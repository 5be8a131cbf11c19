// The ways in which libfabric's efa provider aborts a process, as strict-fabric.c plays them.
import test from 'ava'
import { resultOf } from '../helpers/child.mjs'
import { onStrictFabric } from '../helpers/connectionless.mjs'

test('an error that belongs to no operation fails its own connection, and no other', async (t) => {
  const failOne = async ({ listen, connect, tell }) => {
    const listener = await listen('efa://127.0.0.1:0')
    const open = async () => [await connect(listener.address), await listener.accept()]
    const [failing, [a, b]] = [await open(), await open()]
    process.env.STRICT_FAILING = '1'
    const errors = (await Promise.all(failing.map((end) => end.closed))).map(({ error }) => error.message)
    await a.send('beside')
    await tell([errors.join(), `${(await b.receive()).data}`])
    process.exit()
  }
  // The variable is there from the start, because adding one could move the list under the fabric's threads.
  const [errors, received] = await resultOf(t, failOne, null, onStrictFabric('efa', { FAILING: 0 }))
  t.regex(errors, /the connection broke: No route to host/)
  t.is(received, 'beside')
})

test('an endpoint locks under 5 MiB, and past the limit the error names `ulimit -l`', async (t) => {
  const dial = async ({ listen, connect, tell }) => {
    const listener = await listen('efa://127.0.0.1:0')
    await tell(await connect(listener.address).then(({ transport }) => transport, String))
    process.exit()
  }
  t.is(await resultOf(t, dial, null, onStrictFabric('efa', { LOCKED_KIB: 5 << 10 })), 'efa')
  t.regex(await resultOf(t, dial, null, onStrictFabric('efa', { LOCKED_KIB: 1 << 10 })), /cannot lock .*`ulimit -l`/)
})

test('a process that uses efa can start a child, which inherits no setting', async (t) => {
  const spawn = async ({ listen, connect, tell }) => {
    const { execSync } = await import('node:child_process')
    await connect((await listen('efa://127.0.0.1:0')).address)
    await tell(`${execSync('echo "[$FI_EFA_FORK_SAFE]"')}`)
    process.exit()
  }
  for (const settings of [{}, { FI_EFA_USE_HUGE_PAGE: '1' }])
    t.is(await resultOf(t, spawn, null, { env: { ...onStrictFabric('efa').env, ...settings } }), '[]\n')
})
