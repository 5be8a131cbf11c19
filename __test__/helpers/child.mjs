// Runs a function in a process of its own.
import { spawn } from 'node:child_process'
import { on, once } from 'node:events'
import { readFileSync } from 'node:fs'
import { setImmediate as turn } from 'node:timers/promises'
import { fileURLToPath } from 'node:url'

export const root = fileURLToPath(new URL('../..', import.meta.url))

/**
 * `main` gets the package, the helpers and `input`, and cannot see the test's variables. What it passes to `tell` comes
 * out of `next`. The channel does not keep it alive.
 */
export function child(t, main, input = null, { env, flags = [], prefix = [], lifeMs = 300_000 } = {}) {
  const source = `
    import * as weftnet from 'weftnet'
    import * as helpers from './__test__/helpers/fabric.mjs'
    const tell = (value) => new Promise((resolve) => process.send(value ?? null, resolve))
    // If the test run is killed, its children must not live on.
    setTimeout(() => process.exit(99), ${lifeMs}).unref()
    await (${main})({ ...weftnet, ...helpers, tell }, ${JSON.stringify(input)})`
  const [program, ...rest] = [...prefix, process.execPath, ...flags, '--input-type=module', '-e', source]
  const process_ = spawn(program, rest, {
    cwd: root,
    env: { ...process.env, ...env },
    stdio: ['ignore', 'ignore', 'pipe', 'ipc'],
  })
  let stderr = ''
  process_.stderr.on('data', (text) => {
    stderr += text
  })
  const messages = on(process_, 'message')
  const exited = once(process_, 'close').then(([code, signal]) => ({ code, signal, stderr }))
  t.teardown(() => process_.kill('SIGKILL') && exited)
  const died = async () => {
    throw new Error(`the child ended early: ${JSON.stringify(await exited)}`)
  }
  return {
    pid: process_.pid,
    exited,
    kill: (signal) => process_.kill(signal),
    /** Resolves once it has stopped. */
    async stop() {
      process_.kill('SIGSTOP')
      while (!/\) T /.test(readFileSync(`/proc/${process_.pid}/stat`, 'utf8'))) await turn()
    },
    next: async () => (await Promise.race([messages.next(), died()])).value[0],
  }
}

/** Runs it to its end, which must be quiet and unaided, and returns the first thing that it told. */
export async function resultOf(t, ...program) {
  const running = child(t, ...program)
  const result = await running.next()
  t.deepEqual(await running.exited, { code: 0, signal: null, stderr: '' })
  return result
}

/** A child that accepts one connection and runs `serve` on it. Returns the child, and this end. */
export async function peer(t, owner, serve, options = {}, spawning = undefined) {
  const main = `async (tools, options) => {
    const listener = await tools.listen(tools.freePort, options)
    await tools.tell(listener.address)
    const connection = await listener.accept()
    await Promise.all([listener.close({ keepConnections: true }), (${serve})(connection, tools)])
  }`
  const running = child(t, main, options, spawning)
  const connection = await owner.connect(await running.next(), options)
  connection.closed.then(() => {})
  return [running, connection]
}
