#!/usr/bin/env node
// The `weftnet` command.
import { existsSync, readFileSync, statSync } from 'node:fs'
import { parseArgs } from 'node:util'
import { printable } from '../common/printable'
import { ConnectionManager } from '../index'
import { call } from './call'
import { cat } from './cat'
import { check } from './check'
import { type PeerOptions, UsageError, withFlagNames } from './connecting'
import { info } from './info'
import { perf } from './perf'
import { sub } from './sub'

const HELP = `Usage:
  weftnet info [--json]                   the libfabric in use, its providers, and why any is not usable
  weftnet check --listen ADDRESS [--once] answer self-tests
  weftnet check ADDRESS [--json]          run every data path to a listener with checked contents, and report
  weftnet perf --listen ADDRESS [--once]  answer measurements
  weftnet perf ADDRESS [--json]           measure latency and bandwidth to a listener
  weftnet cat --listen ADDRESS            write one caller's bytes to standard output
  weftnet cat ADDRESS                     send standard input
  weftnet call ADDRESS METHOD [JSON]      call an RpcServer's method, and print the reply as JSON
  weftnet sub ADDRESS TOPIC... [--json]   print a Publisher's messages until its feed ends

ADDRESS is host:port, or PROVIDER://host:port with tcp, verbs, shm, efa, cxi or any other that info lists. Quote one with a ;
check, perf and cat take several, as rails.
TOPIC is a name, a 64-bit id such as 42 or 0x2a, or a prefix such as 'hits.*'.

Options:
  --size BYTES        perf: the message size for bandwidth, such as 64, 4K or 1M (default 1M)
  --seconds N         perf: how long to measure bandwidth (default 5). check: how long in all (default 60)
  --stream            call: the method streams; print each item on a line
  --wait              sub: slow the publisher down rather than miss messages
  --devices NAME,...  use only these devices, named as info lists them
  --retry             keep dialling for 10 s until the listener is there
  --secret-file PATH  the secret that both ends must hold; the default is $WEFTNET_SECRET
  --tls               encrypt, with the secret vouching for the keys
  --cert PATH         encrypt, with this PEM certificate or chain; a listener needs one
  --key PATH          its private key
  --ca PATH           encrypt, and trust the peers that this has signed; a listener then demands a certificate
  --servername NAME   the name that the listener's certificate must have, if not the host that is dialled
  -h, --help          this text
  -v, --version       weftnet's version

Exit status: 0 on success, 1 if it failed or was cut short, 2 if the command line is wrong.
`

const text = { type: 'string' } as const
const flag = { type: 'boolean' } as const
const OPTIONS = {
  listen: flag,
  once: flag,
  json: flag,
  retry: flag,
  stream: flag,
  wait: flag,
  size: text,
  seconds: text,
  devices: text,
  'secret-file': text,
  tls: flag,
  cert: text,
  key: text,
  ca: text,
  servername: text,
  help: { ...flag, short: 'h' },
  version: { ...flag, short: 'v' },
} as const

function parse() {
  try {
    return parseArgs({ options: OPTIONS, allowPositionals: true })
  } catch (error) {
    throw new UsageError((error as Error).message.replace(/\. To specify.*/s, ''))
  }
}

function sizeOf(given: string): number {
  const [, digits, unit = ''] = /^(\d+)\s*([kmg])?(?:i?b)?$/i.exec(given.trim()) ?? []
  const size = Number(digits) * 1024 ** (unit === '' ? 0 : 'kmg'.indexOf(unit.toLowerCase()) + 1)
  if (size >= 1 && size <= 64 << 20) return size
  throw new UsageError(`--size must be from 1 to 64M, not ${given}`)
}

function secondsOf(given: string): number {
  if (Number(given) > 0 && Number.isFinite(Number(given))) return Number(given)
  throw new UsageError(`--seconds must be a positive number, not ${given}`)
}

function readFile(option: string, file: string): Buffer {
  // The error of a missing file would print it.
  if (file.includes('-----BEGIN')) throw new UsageError(`--${option} takes the path of a file, not its contents`)
  if (existsSync(file) && statSync(file).isDirectory()) throw new UsageError(`--${option} ${file} is a directory`)
  return readFileSync(file)
}

function tlsOf(values: ReturnType<typeof parse>['values']): PeerOptions['tls'] {
  const [cert, key, ca] = (['cert', 'key', 'ca'] as const).map((option) =>
    values[option] === undefined ? undefined : readFile(option, values[option]),
  )
  const { servername } = values
  return cert || key || ca || servername ? { cert, key, ca, servername } : values.tls
}

function readSecret(file: string): Buffer {
  // An editor's final newline is no part of the secret.
  return Buffer.from(
    readFile('secret-file', file)
      .toString('latin1')
      .replace(/\r?\n$/, ''),
    'latin1',
  )
}

async function main(): Promise<void> {
  const { values, positionals } = parse()
  const [command, ...addresses] = positionals
  if (values.help || command === 'help') return void process.stdout.write(HELP)
  if (values.version) return console.log(require('../../package.json').version)
  if (command === 'info' && addresses.length > 0) throw new UsageError(`info takes no argument, not ${addresses[0]}`)
  if (command === 'info') return info(values.json === true)
  const isPattern = command === 'call' || command === 'sub'
  if (command !== 'perf' && command !== 'cat' && command !== 'check' && !isPattern)
    throw new UsageError(command ? `unknown command ${command}` : 'name a command')
  if (addresses.length === 0) throw new UsageError(`${command} needs an address`)
  if (isPattern && values.listen) throw new UsageError(`${command} only dials, so it takes no --listen`)
  const words = isPattern ? addresses.splice(1) : []
  const path = addresses.find((address) => command === 'cat' && !address.includes(':') && existsSync(address))
  if (path) throw new UsageError(`cat names no file: use \`${values.listen ? '>' : '<'} ${path}\``)
  const file = values['secret-file']
  const secret = file === undefined ? process.env.WEFTNET_SECRET : readSecret(file)
  if (secret?.length === 0) throw new UsageError(`the secret in ${file ?? '$WEFTNET_SECRET'} is empty`)
  const peerOptions: PeerOptions = {
    addresses,
    secret,
    tls: tlsOf(values),
    listens: values.listen === true,
    retries: values.retry === true,
    manager: new ConnectionManager({ devices: values.devices?.split(',').map((name) => name.trim()) }),
  }
  if (command === 'call') return call(peerOptions, words, values.stream === true)
  if (command === 'sub') return sub(peerOptions, words, { json: values.json === true, wait: values.wait === true })
  if (command === 'cat') return cat(peerOptions)
  const [asJson, once] = [values.json === true, values.once === true]
  if (command === 'check') return check(peerOptions, { seconds: secondsOf(values.seconds ?? '60'), asJson, once })
  return perf(peerOptions, {
    size: sizeOf(values.size ?? '1M'),
    seconds: secondsOf(values.seconds ?? '5'),
    asJson,
    once,
  })
}

main().catch((error: Error) => {
  const isUsage = error instanceof UsageError || error instanceof TypeError || error instanceof RangeError
  const { code } = error as { code?: string }
  const message = code === 'EPIPE' ? 'standard output was closed before everything had been written' : error.message
  const suffix = isUsage ? '\nTry `weftnet --help`.' : code && !message.includes(code) ? ` (${code})` : ''
  console.error(`weftnet: ${printable(withFlagNames(message))}${suffix}`)
  process.exit(isUsage ? 2 : 1)
})
