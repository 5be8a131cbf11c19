import { execFileSync } from 'node:child_process'
import { mkdtempSync, readFileSync, rmSync } from 'node:fs'
import { tmpdir } from 'node:os'
import { child, root } from './child.mjs'

/** The addresses at which this process has mapped rings. */
export function ringMappings() {
  const lines = readFileSync('/proc/self/maps', 'utf8').split('\n')
  return lines.filter((line) => line.includes('memfd:weftnet')).map((line) => Number.parseInt(line, 16))
}

/** How to start a child in which a system call returns `errno` and does nothing. */
export function withFailingCall(t, call, errno) {
  const folder = mkdtempSync(`${tmpdir()}/weftnet-`)
  t.teardown(() => rmSync(folder, { recursive: true }))
  execFileSync('cc', ['-o', `${folder}/failing-call`, `${root}__test__/shm/failing-call.c`])
  return { prefix: [`${folder}/failing-call`, call, `${errno}`] }
}

async function echo({ listen, tell }, { address = '127.0.0.1:0', options, user }) {
  if (user) process.setuid(user)
  const listener = await listen(address, options)
  listener.on('connection', (connection) => {
    connection.closed.then(() => {})
    connection.on('message', (data, tag) => connection.send(data, tag).catch(() => {}))
  })
  await tell(listener.address)
}

/** A child that sends every message back, and its address. */
export async function echoing(t, settings = {}, spawning = undefined) {
  const running = child(t, echo, settings, spawning)
  return Object.assign(running, { address: await running.next() })
}

/** A connection whose end, which comes with its child's, is no cause for a warning. */
export async function connectQuietly(owner, address, options) {
  const connection = await owner.connect(address, options)
  connection.closed.then(() => {})
  return connection
}

export async function isEchoed(connection, message = Buffer.from('there and back')) {
  await connection.send(message)
  return (await connection.receive()).data.equals(message)
}
