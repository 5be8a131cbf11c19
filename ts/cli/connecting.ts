// Where a command listens or dials.
import { nameOf } from '../common/address'
import { printable } from '../common/printable'
import type { Connection, ConnectionManager, ConnectOptions, Listener, WeftError } from '../index'

export class UsageError extends Error {}

export interface PeerOptions {
  addresses: string[]
  secret: string | Buffer | false
  tls: ConnectOptions['tls']
  listens: boolean
  retries: boolean
  metadata: string | undefined
  /** Aborts at the end of `--timeout`. */
  signal: AbortSignal | undefined
  manager: ConnectionManager
}

/** Only one final newline is dropped from a file, since a secret of random bytes may end in any other. */
function secretHint(secret: PeerOptions['secret']): string {
  const text = secret ? Buffer.alloc(Buffer.byteLength(secret), secret).toString('latin1') : ''
  if (/^(\xff\xfe|\xfe\xff)/.test(text)) return '; the secret here is saved as UTF-16'
  if (text.startsWith('\xef\xbb\xbf')) return '; the secret here begins with a byte order mark, which counts'
  if (/^[ \t\r\n]/.test(text)) return '; the secret here begins with a space or a blank line, which counts'
  if (/[ \t\r\n]$/.test(text)) return '; the secret here ends in a space or a blank line, which counts'
  return "; look for a stray space or blank line in the other end's"
}

/** The library's errors name its options. */
export function withFlagNames(message: string): string {
  return message.replace(/\btls\.(cert|key|ca|servername)\b/g, '--$1').replace(' or a path', '')
}

export function explain(error: WeftError, secret: PeerOptions['secret'], command?: string): WeftError {
  if (error.code === 'ERR_AUTH' && error.message.includes('differ')) error.message += secretHint(secret)
  if (error.code === 'ERR_REJECTED' && command)
    error.message += `; both ends must run \`${command}\`, one caller at a time`
  return error
}

/** Both ends name their command in their metadata, so that neither is paired with another program by mistake. */
export async function listenAt(
  { addresses, secret, tls, manager }: PeerOptions,
  command: string,
  maxConnections: number,
): Promise<Listener> {
  const listener = await manager.listen(addresses, {
    secret,
    tls,
    maxConnections,
    metadata: command,
    admit: ({ metadata }) => `${metadata}` === command,
  })
  listener.on('rejected', (error) =>
    console.error(`weftnet: turned down ${printable(withFlagNames(explain(error, secret, command).message))}`),
  )
  console.error(`listening on ${listener.addresses.map(nameOf).join(' ')} (${listener.address.provider})`)
  return listener
}

export function dialOptions({
  secret,
  tls,
  retries,
  metadata,
  signal,
  manager,
}: PeerOptions): ConnectOptions & { manager: ConnectionManager } {
  return { secret, tls, retry: retries, metadata, signal, timeoutMs: signal && Infinity, manager }
}

export async function dial(peerOptions: PeerOptions, command: string): Promise<Connection> {
  const { manager, ...options } = dialOptions(peerOptions)
  const connection = await manager
    .connect(peerOptions.addresses, { ...options, metadata: command })
    .catch((error: WeftError) => {
      throw explain(error, peerOptions.secret, command)
    })
  void connection.closed
  if (`${connection.peerMetadata}` === command) return connection
  connection.destroy()
  throw new Error(`${nameOf(connection.remoteAddress)}: the listener is another program, not \`${command} --listen\``)
}
