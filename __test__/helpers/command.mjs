// Runs the `weftnet` command.
import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { buffer, text } from 'node:stream/consumers'
import { root } from './child.mjs'

export function start(t, line, env) {
  const command = spawn(process.execPath, [`${root}dist/cli/main.js`, ...line.split(' ')], {
    env: { ...process.env, ...env },
  })
  command.stdin.on('error', () => {})
  t.teardown(() => command.kill('SIGKILL'))
  return command
}

export async function finish(command) {
  const [stdout, stderr, [code]] = await Promise.all([
    command.stdout.destroyed || buffer(command.stdout),
    text(command.stderr),
    once(command, 'exit'),
  ])
  return { stdout, stderr, code }
}

export async function listening(t, line, env) {
  const command = start(t, `${line} --listen 127.0.0.1:0`, env)
  await once(command.stderr, 'readable')
  return [command, /127\.0\.0\.1:\d+/.exec(command.stderr.read())[0]]
}
