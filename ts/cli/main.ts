#!/usr/bin/env node
// The `weftnet` command.
import { existsSync } from 'node:fs'
import { printable } from '../common/printable'
import { afterAnyTime } from '../common/timers'
import { ConnectionManager, WeftError } from '../index'
import { call } from './call'
import { cat } from './cat'
import { check } from './check'
import { type PeerOptions, UsageError, withFlagNames } from './connecting'
import { secretOf, tlsOf } from './credentials'
import { checkFlags, countOf, headersOf, parseCommandLine, secondsOf, sizeOf, timeoutOf } from './flags'
import { hostInfo } from './host-info'
import { peerInfo, probe } from './inspect'
import { perf } from './perf'
import { sub } from './sub'

const HELP = `Usage:
  weftnet info [--json]                   the libfabric in use, its providers, and why any is not usable
  weftnet info ADDRESS [--json]           an RpcServer's methods, or a Publisher's retained topics
  weftnet probe ADDRESS                   exit 0 if a server there is ready, or a publisher answers, and else 1
  weftnet check --listen ADDRESS [--once] answer self-tests
  weftnet check ADDRESS [--json]          run every data path to a listener with checked contents, and report
  weftnet perf --listen ADDRESS [--once]  answer measurements
  weftnet perf ADDRESS [--json]           measure latency and bandwidth to a listener
  weftnet cat --listen ADDRESS            write one caller's bytes to standard output; it sends nothing
  weftnet cat ADDRESS                     send standard input
  weftnet call ADDRESS METHOD [JSON]      call an RpcServer's method, and print the reply as JSON; - reads standard input
  weftnet sub ADDRESS TOPIC... [--json]   print a Publisher's messages until its feed ends

ADDRESS is host:port, or PROVIDER://host:port with tcp, verbs, shm, efa, cxi or any other that info lists. Quote one with a ;
check, perf and cat take several, as rails.
TOPIC is a name, a 64-bit id such as 42 or 0x2a, or a prefix such as 'hits.*'. sub sums up a message of over 1 KiB; --json prints it whole.

Options:
  --size BYTES        perf: the message size for bandwidth, such as 64, 4K or 1M (default 1M)
  --seconds N         perf: how long to measure bandwidth (default 5). check: how long in all (default 60)
  --stream            call: the method streams; print each item on a line
  --timeout SECONDS   call, probe, info: how long in all, such as 2, 0.5 or 500ms (default: none, 5 and 10)
  --header NAME=VALUE call: a header; give it once for each
  --metadata TEXT     call, sub, probe, info: what the listener's \`admit\` and its methods see as metadata
  --count N           sub: stop after N messages
  --decode            sub: show messages that \`encode\` made as their values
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

const DEFAULT_TIMEOUTS: Record<string, string | undefined> = { probe: '5', info: '10' }

/** The time counts from the start of the process, as it does for whoever waits for it. */
function signalAt(deadlineMs: number): AbortSignal | undefined {
  if (deadlineMs === Infinity) return undefined
  const controller = new AbortController()
  const late = new WeftError(`there was no answer within --timeout, which is ${deadlineMs} ms`, { code: 'ETIMEDOUT' })
  afterAnyTime(deadlineMs - performance.now(), () => controller.abort(late), false)
  return controller.signal
}

async function main(): Promise<void> {
  const { flags, words } = parseCommandLine()
  const [command, ...addresses] = words
  if (flags.help || command === 'help') return void process.stdout.write(HELP)
  if (flags.version) return console.log(require('../../package.json').version)
  checkFlags(words, flags)
  const [asJson, once] = [flags.json === true, flags.once === true]
  if (command === 'info' && addresses.length === 0) return hostInfo(asJson)
  if (addresses.length === 0) throw new UsageError(`${command} needs an address`)
  const operands = command === 'call' || command === 'sub' ? addresses.splice(1) : []
  const path = addresses.find((address) => command === 'cat' && !address.includes(':') && existsSync(address))
  if (path) throw new UsageError(`cat names no file: use \`${flags.listen ? '>' : '<'} ${path}\``)
  const timeout = flags.timeout ?? DEFAULT_TIMEOUTS[command]
  const deadlineMs = timeout === undefined ? Infinity : timeoutOf(timeout)
  const signal = signalAt(deadlineMs)
  const peerOptions: PeerOptions = {
    addresses,
    secret: secretOf(flags),
    tls: tlsOf(flags),
    listens: flags.listen === true,
    retries: flags.retry === true,
    metadata: flags.metadata,
    signal,
    manager: new ConnectionManager({ devices: flags.devices?.split(',').map((name) => name.trim()) }),
  }
  const headers = flags.header && headersOf(flags.header)
  const count = flags.count === undefined ? Infinity : countOf(flags.count)
  if (command === 'probe') return probe(peerOptions)
  if (command === 'info') return peerInfo(peerOptions, asJson)
  if (command === 'call') return call(peerOptions, operands, { streams: flags.stream === true, headers, deadlineMs })
  if (command === 'sub')
    return sub(peerOptions, operands, { json: asJson, wait: flags.wait === true, decode: flags.decode === true, count })
  if (command === 'cat') return cat(peerOptions)
  if (command === 'check') return check(peerOptions, { seconds: secondsOf(flags.seconds ?? '60'), asJson, once })
  return perf(peerOptions, { size: sizeOf(flags.size ?? '1M'), seconds: secondsOf(flags.seconds ?? '5'), asJson, once })
}

main().catch((error: Error) => {
  const isUsage = error instanceof UsageError || error instanceof TypeError || error instanceof RangeError
  const { code } = error as { code?: string }
  const message = code === 'EPIPE' ? 'standard output was closed before everything had been written' : error.message
  const suffix = isUsage ? '\nTry `weftnet --help`.' : code && !message.includes(code) ? ` (${code})` : ''
  console.error(`weftnet: ${printable(withFlagNames(message))}${suffix}`)
  process.exit(isUsage ? 2 : 1)
})
