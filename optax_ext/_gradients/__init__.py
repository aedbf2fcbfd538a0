"""Operations on gradient pytrees, whose leaves may be dense or sparse."""
