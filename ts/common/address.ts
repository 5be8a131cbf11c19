import type { Address } from './types'

export function nameOf({ host, port }: Address): string {
  return host.includes(':') ? `[${host}]:${port}` : `${host}:${port}`
}

function asText(this: Address): string {
  return nameOf(this)
}

/** Makes it print as `host:port`. The method is not enumerable, so it stays plain data. */
export function named(address: Address): Address {
  return Object.defineProperty(address, 'toString', { value: asText, writable: true, configurable: true })
}
