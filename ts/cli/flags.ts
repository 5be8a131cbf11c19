// The flags, and which command takes which. A flag that would do nothing is an error.
import { parseArgs } from 'node:util'
import { UsageError } from './connecting'

const text = { type: 'string' } as const
const flag = { type: 'boolean' } as const
const OPTIONS = {
  listen: flag,
  once: flag,
  json: flag,
  retry: flag,
  stream: flag,
  wait: flag,
  decode: flag,
  count: text,
  timeout: text,
  header: { ...text, multiple: true },
  metadata: text,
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

type Name = keyof typeof OPTIONS
export type Flags = ReturnType<typeof parse>['values']

const CONNECTING: Name[] = ['devices', 'secret-file', 'tls', 'cert', 'key', 'ca']
const LISTENING: Name[] = [...CONNECTING, 'listen', 'once']
const DIALLING: Name[] = [...CONNECTING, 'retry', 'servername']
const PATTERN: Name[] = [...DIALLING, 'metadata']
/** `cat --listen` always serves once and `call` always prints JSON, so asking them for that is no mistake. */
const TAKEN = new Map<string, Name[]>([
  ['info', ['json']],
  ['info ADDRESS', [...PATTERN, 'json', 'timeout']],
  ['probe', [...PATTERN, 'timeout']],
  ['check', [...DIALLING, 'json', 'seconds']],
  ['check --listen', LISTENING],
  ['perf', [...DIALLING, 'json', 'seconds', 'size']],
  ['perf --listen', LISTENING],
  ['cat', DIALLING],
  ['cat --listen', LISTENING],
  ['call', [...PATTERN, 'json', 'stream', 'timeout', 'header']],
  ['sub', [...PATTERN, 'json', 'wait', 'count', 'decode']],
])

function parse() {
  try {
    return parseArgs({ options: OPTIONS, allowPositionals: true, tokens: true })
  } catch (error) {
    const cause = (error as Error).message.replace(/\. To specify.*/s, '')
    const isNumber = /^Unknown option '-\d/.test(cause)
    throw new UsageError(isNumber ? 'put -- before a negative number, as in: call ADDRESS METHOD -- -5' : cause)
  }
}

export function parseCommandLine(): { flags: Flags; words: string[] } {
  const { values, positionals, tokens } = parse()
  for (const token of tokens) {
    if (token.kind !== 'option' || token.value === undefined) continue
    if (token.value === '') throw new UsageError(`--${token.name} is empty: is a shell variable not set?`)
    if (token.name !== 'header' && token.value !== values[token.name])
      throw new UsageError(`--${token.name} is given more than once, and takes one value`)
  }
  return { flags: values, words: positionals }
}

/** Refuses an unknown command, and any flag that the command would ignore. */
export function checkFlags([command, address]: string[], flags: Flags): void {
  if (!command) throw new UsageError('name a command')
  const variants = [flags.listen && `${command} --listen`, address && `${command} ADDRESS`]
  const form = variants.find((variant) => variant && TAKEN.has(variant)) || command
  const taken = TAKEN.get(form)
  if (!taken || command.includes(' ')) throw new UsageError(`unknown command ${command}`)
  const ignored = (Object.keys(flags) as Name[]).find((name) => !taken.includes(name))
  if (!ignored) return
  const takers = [...TAKEN].filter(([, names]) => names.includes(ignored)).map(([taker]) => taker)
  const dialling = flags.listen && TAKEN.get(command)?.includes(ignored)
  throw new UsageError(
    `${form} takes no --${ignored}, which is for ${dialling ? 'the end that dials' : takers.join(', ')}`,
  )
}

export function sizeOf(given: string): number {
  const [, digits, unit = ''] = /^(\d+)\s*([kmg])?(?:i?b)?$/i.exec(given.trim()) ?? []
  const size = Number(digits) * 1024 ** (unit === '' ? 0 : 'kmg'.indexOf(unit.toLowerCase()) + 1)
  if (size >= 1 && size <= 64 << 20) return size
  throw new UsageError(`--size must be from 1 to 64M, not ${given}`)
}

/** In milliseconds. */
export function timeoutOf(given: string): number {
  const [, digits, unit = 's'] = /^(\d+\.?\d*|\.\d+)\s*(ms|s|m)?$/i.exec(given.trim()) ?? []
  const ms = Number(digits) * ({ ms: 1, m: 60_000 }[unit.toLowerCase()] ?? 1000)
  if (ms > 0) return ms
  throw new UsageError(`--timeout must be a positive number of seconds, or such as 500ms or 2m, not ${given}`)
}

export function countOf(given: string): number {
  if (/^\d+$/.test(given.trim()) && Number(given) > 0) return Number(given)
  throw new UsageError(`--count must be a whole number from 1, not ${given}`)
}

export function headersOf(given: string[]): Record<string, string> {
  const headers = new Map<string, string>()
  for (const header of given) {
    const [, name, value] = /^\s*([^\s=]+)\s*=(.*)$/s.exec(header) ?? []
    // The text may hold a token, so it is not shown.
    if (name === undefined)
      throw new UsageError('--header takes NAME=VALUE, with an equals sign and no space in the name')
    if (headers.has(name)) throw new UsageError(`the header ${name} is given more than once`)
    headers.set(name, value)
  }
  return Object.fromEntries(headers)
}

export function secondsOf(given: string): number {
  if (Number(given) > 0 && Number.isFinite(Number(given))) return Number(given)
  throw new UsageError(`--seconds must be a positive number, not ${given}`)
}
