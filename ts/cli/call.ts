// `weftnet call`: one call, with its request and its reply as JSON.
import { isUtf8 } from 'node:buffer'
import { fstatSync } from 'node:fs'
import { watchSignal } from '../common/signals'
import { type RemoteError, RpcClient, type WeftError } from '../index'
import { dialOptions, explain, type PeerOptions, UsageError } from './connecting'
import { formatJson, parseJson } from './json'
import { printLines } from './terminal'

const QUOTING_ADVICE = `. Quote it for the shell, as '"text"' or '{"a":1}'`

function requestOf(json: string | undefined, advice: string): unknown {
  try {
    return json === undefined ? undefined : parseJson(json)
  } catch (error) {
    throw new UsageError(`the request is not JSON: ${(error as Error).message}${advice}`)
  }
}

/** More than a server accepts by default. An endless input would otherwise be read for ever. */
const MOST_INPUT_BYTES = 256 << 20

async function readInput(signal: AbortSignal | undefined): Promise<string> {
  const chunks: Buffer[] = []
  let length = 0
  const stopListening = signal && watchSignal(signal, () => process.stdin.destroy(signal.reason))
  for await (const chunk of process.stdin) {
    length += chunk.length
    if (length > MOST_INPUT_BYTES) throw new UsageError('the request on standard input is longer than 256 MiB')
    chunks.push(chunk)
  }
  stopListening?.()
  const bytes = Buffer.concat(chunks)
  if (!isUtf8(bytes)) throw new UsageError('the request on standard input is not UTF-8')
  if (length === 0) throw new UsageError('standard input is empty; for no request, leave the - out')
  return new TextDecoder().decode(bytes)
}

/** Without a `-`, standard input is left unread, since in a script it may be meant for a later command. */
function warnOfInput(): void {
  const input = fstatSync(0)
  if (input.isFIFO() || (input.isFile() && input.size > 0))
    console.error('weftnet: calling with no request: standard input is not read, unless the request is given as -')
}

export interface CallFlags {
  streams: boolean
  headers: Record<string, string> | undefined
  /** When `--timeout` ends, counted from the start of the process. */
  deadlineMs: number
}

export async function call(peerOptions: PeerOptions, words: string[], flags: CallFlags): Promise<void> {
  const [method, json, extra] = words
  if (method === undefined) throw new UsageError('call needs a method')
  if (extra !== undefined)
    throw new UsageError(`call takes one request, so quote it for the shell: ${extra} is left over`)
  const request = json === '-' ? requestOf(await readInput(peerOptions.signal), '') : requestOf(json, QUOTING_ADVICE)
  if (json === undefined) warnOfInput()
  const client = await RpcClient.connect(peerOptions.addresses, dialOptions(peerOptions)).catch((error: WeftError) => {
    throw explain(error, peerOptions.secret)
  })
  async function* lines(): AsyncGenerator<string> {
    const options = { headers: flags.headers, timeoutMs: Math.max(0, Math.floor(flags.deadlineMs - performance.now())) }
    const values = flags.streams
      ? client.stream(method, request, options)
      : [await client.call(method, request, options)]
    for await (const value of values) yield formatJson(value)
  }
  await printLines(lines()).catch((error: Error) => {
    error.message = error.message.replace(/use `stream`$/, 'add --stream').replace(/use `call`$/, 'leave out --stream')
    // The call had only what dialling had left of the time.
    if (error.cause === undefined)
      error.message = error.message.replace(
        /finish in \d+ ms/,
        `finish within --timeout, which is ${flags.deadlineMs} ms`,
      )
    const { code, details, message } = (error.cause ?? {}) as Partial<RemoteError>
    if (code !== undefined) error.message += `, with the code ${code}`
    if (details !== undefined && details !== message) error.message += `, with the details ${formatJson(details)}`
    throw error
  })
  await client.close()
}
