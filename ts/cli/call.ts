// `weftnet call`: one call, with its request and its reply as JSON.
import { fstatSync } from 'node:fs'
import { type RemoteError, RpcClient, type WeftError } from '../index'
import { dialOptions, explain, type PeerOptions, UsageError } from './connecting'
import { formatJson, parseJson } from './json'
import { printLines } from './terminal'

function requestOf(json: string | undefined): unknown {
  try {
    return json === undefined ? undefined : parseJson(json)
  } catch (error) {
    throw new UsageError(
      `the request is not JSON: ${(error as Error).message}. Quote it for the shell, as '"text"' or '{"a":1}'`,
    )
  }
}

/** Standard input is left unread, since in a script it may be meant for a later command. */
function warnOfInput(): void {
  const input = fstatSync(0)
  if (input.isFIFO() || (input.isFile() && input.size > 0))
    console.error('weftnet: calling with no request: standard input is not read, so give the JSON as an argument')
}

export async function call(peerOptions: PeerOptions, words: string[], streams: boolean): Promise<void> {
  const [method, json, extra] = words
  if (method === undefined) throw new UsageError('call needs a method')
  if (extra !== undefined)
    throw new UsageError(`call takes one request, so quote it for the shell: ${extra} is left over`)
  const request = requestOf(json)
  if (json === undefined) warnOfInput()
  const client = await RpcClient.connect(peerOptions.addresses, dialOptions(peerOptions)).catch((error: WeftError) => {
    throw explain(error, peerOptions.secret)
  })
  async function* lines(): AsyncGenerator<string> {
    const values = streams ? client.stream(method, request) : [await client.call(method, request)]
    for await (const value of values) yield formatJson(value)
  }
  await printLines(lines()).catch((error: Error) => {
    error.message = error.message.replace(/use `stream`$/, 'add --stream').replace(/use `call`$/, 'leave out --stream')
    const { code, details, message } = (error.cause ?? {}) as Partial<RemoteError>
    if (code !== undefined) error.message += `, with the code ${code}`
    if (details !== undefined && details !== message) error.message += `, with the details ${formatJson(details)}`
    throw error
  })
  await client.close()
}
